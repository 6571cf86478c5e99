#include "hub/serve/assignment.h"

#include "hub/serve/relays.h"

#include <inttypes.h>

/* A relay may take this long to find that it cannot read the bucket. */
#define LEAVING_BUCKET_MS 15000
#define LOG_SHORTAGE_EVERY_MS 3600000

void assignment_outdate_passes(serving *s, uint64_t relay_number) {
    const peer *relay = roster_find_number(s->roster, relay_number);
    if (relay)
        s->clients[relay->slot].passes_outdated = true;
}

static void tell_source(serving *s, peer *p) {
    served_client *c = &s->clients[p->slot];
    if (c->source_told && c->told_relay == c->source.relay &&
        c->told_streams == c->source.hub_streams &&
        c->told_relay_streams == c->source.relay_streams)
        return;
    if (c->told_relay != c->source.relay) {
        relays_withdraw_snapshot(s, p, "the follower has another source now");
        c->delivery.may_be_bettered = delivery_is_a_start(&c->delivery);
    }
    c->source_told = true;
    c->told_relay = c->source.relay;
    c->told_streams = c->source.hub_streams;
    c->told_relay_streams = c->source.relay_streams;
    c->told_at = s->loop->now;
    msg_source source = {.hub_streams = c->told_streams,
                         .relay = c->told_relay,
                         .relay_streams = c->told_relay_streams};
    if (source.relay) {
        const peer *relay = roster_find_number(s->roster, source.relay);
        source.relay_url = relay->hello.relay;
        source.relay_url.token = peer_pass(p, relay);
        source.relay_patience_ms = s->mirror->is_open ? LEAVING_BUCKET_MS : 0;
    }
    peer_limit_streams(p, source.hub_streams);
    peer_send(p, &(message){MSG_SOURCE, .source = source});
}

static void send_passes(const serving *s, const peer *relay) {
    _Static_assert(MAX_PEERS <= MAX_PASSES, "one message has room for every follower");
    token passes[MAX_PEERS];
    size_t count = 0;
    for (size_t i = 0; i < s->roster->count; i++)
        if (serve_client(s, s->roster->peers[i])->source.relay == relay->number)
            passes[count++] = peer_pass(s->roster->peers[i], relay);
    peer_send(relay, &(message){MSG_PASSES, .passes = {passes, count}});
}

/* Tells each relay whose followers have changed whom it may serve from now on. */
static void tell_relays(serving *s) {
    const roster *r = s->roster;
    for (size_t i = 0; i < r->count; i++) {
        const served_client *c = serve_client(s, r->peers[i]);
        if (c->told_relay != c->source.relay) {
            assignment_outdate_passes(s, c->told_relay);
            assignment_outdate_passes(s, c->source.relay);
        }
    }
    for (size_t i = 0; i < r->count; i++) {
        served_client *c = &s->clients[r->peers[i]->slot];
        if (c->passes_outdated && peer_has(r->peers[i], FEATURE_PASSES))
            send_passes(s, r->peers[i]);
        c->passes_outdated = false;
    }
}

void assignment_update(serving *s) {
    const roster *r = s->roster;
    recipient *all[MAX_PEERS];
    for (size_t i = 0; i < r->count; i++)
        all[i] = &s->clients[r->peers[i]->slot].source;
    sources_assign(all, r->count, s->max_streams, s->loop->now);
    if (descriptors_limit_streams(&r->descriptors, all, r->count) &&
        s->loop->now >= s->quiet_until) {
        log_line(s->log,
                 "followers get fewer streams than they ask for, to fit the limit of %" PRIu64
                 " open files: raise the hub's `ulimit -Hn`",
                 r->descriptors.limit);
        s->quiet_until = s->loop->now + LOG_SHORTAGE_EVERY_MS;
    }
    tell_relays(s);
    for (size_t i = 0; i < r->count; i++)
        tell_source(s, r->peers[i]);
    s->assign_at = s->loop->now + ASSIGN_EVERY_MS;
}
