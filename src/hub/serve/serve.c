#include "hub/serve/serve.h"

#include "hub/serve/answers.h"
#include "hub/serve/assignment.h"
#include "hub/serve/links.h"
#include "hub/serve/relays.h"
#include "hub/serve/sending.h"

static void forget_delivery(served_client *c) {
    parcel_release(&c->delivery.opening);
    parcel_release(&c->delivery.parcel);
    buffer_free(&c->lacking);
}

void serve_on_join(serving *s, const peer *p) {
    const uint32_t parts = peer_publishes(p) ? (uint32_t)max_u64(p->hello.parts, 1) : 0;
    s->clients[p->slot] =
        (served_client){.source = {.number = p->number,
                                   .region = p->hello.region,
                                   .offers_relay = p->hello.offers_relay,
                                   .publisher_parts = parts,
                                   .wanted_streams = p->hello.streams},
                        .delivery.need.held = HOLDING_NOTHING,
                        .report = {.active = HOLDING_NOTHING, .staged = SPW_NO_VERSION},
                        .sync_ms = -1,
                        .progress_at = s->loop->now};
    s->assign_at = 0;
}

void serve_on_leave(serving *s, const peer *p) {
    assignment_outdate_passes(s, s->clients[p->slot].told_relay);
    forget_delivery(&s->clients[p->slot]);
    s->assign_at = 0;
}

void serve_close(serving *s) {
    for (size_t i = 0; i < MAX_PEERS; i++)
        forget_delivery(&s->clients[i]);
}

static void take_need(serving *s, served_client *c, const msg_need *need) {
    delivery *d = &c->delivery;
    if (need->last_failed && d->parcel && d->kind > PARCEL_LAYOUT)
        deriver_distrust(s->deriver, d->parcel);
    else if (need->last_failed && d->parcel && d->parcel != upload_under_way(s->upload))
        storage_suspect(s->storage, d->key);
    forget_delivery(c);
    *d = (delivery){.waiting = true, .need = *need};
    buffer_put(&c->lacking, need->lacking.data, need->lacking.size);
    d->need.lacking = buffer_slice(&c->lacking);
}

/* A version from before the follower joined would give its age, and not how long it took. */
static int64_t sync_time(const serving *s, const served_client *c, int64_t number) {
    const size_t at = (size_t)number % TIMED_UPLOADS;
    const bool timed =
        c->joined_at && s->uploads[at].began_at >= c->joined_at && s->uploads[at].number == number;
    return timed ? s->loop->now - s->uploads[at].began_at : -1;
}

static void take_report(serving *s, const peer *p, const msg_report *report) {
    served_client *c = &s->clients[p->slot];
    if (!c->has_reported && report->active.any)
        c->joined_at = s->loop->now;
    if (report->staged != c->report.staged)
        c->sync_ms = sync_time(s, c, report->staged);
    if (report->failure[0] && strcmp(report->failure, c->report.failure) != 0)
        log_line(s->log, "on %s, %s", p->hello.name, report->failure);
    if (report->relay_room != c->source.relay_room)
        s->assign_at = 0;
    if (report->fetches.join_bytes != c->report.fetches.join_bytes)
        c->progress_at = s->loop->now;
    c->source.relay_room = report->relay_room;
    c->report = *report;
    c->has_reported = true;
}

static void take_relay_failure(serving *s, const peer *p, uint64_t number) {
    served_client *c = &s->clients[p->slot];
    const peer *relay = roster_find_number(s->roster, number);
    if (c->delivery.snapshot && relay && number == c->told_relay) {
        relays_withdraw_snapshot(s, p, "its relay has failed");
        relays_tend_relay(s, relay, true);
    }
    sources_avoid(&c->source, number, s->loop->now);
    c->source_told = false;
    s->assign_at = 0;
}

void serve_on_message(serving *s, const peer *p, const message *m) {
    if (m->type == MSG_NEED)
        take_need(s, &s->clients[p->slot], &m->need);
    else if (m->type == MSG_REPORT)
        take_report(s, p, &m->report);
    else if (m->type == MSG_WANT_LINKS)
        links_take_want(s, p, &m->want_links);
    else if (m->type == MSG_BUCKET_FAILED)
        links_take_failure(s, p, &m->bucket_failed);
    else
        take_relay_failure(s, p, m->relay_failed);
}

static void note_readiness(serving *s, served_client *c) {
    const delivery *d = &c->delivery;
    const bool is_ready = d->need.held.version != SPW_NO_VERSION && !client_is_starting(c) &&
                          !(delivery_is_offered(d) && delivery_is_a_start(d));
    if (is_ready != c->source.is_ready && c->source.offers_relay)
        s->assign_at = 0;
    c->source.is_ready = is_ready;
}

void serve_tick(serving *s) {
    const roster *r = s->roster;
    for (size_t i = 0; i < r->count; i++)
        note_readiness(s, &s->clients[r->peers[i]->slot]);
    if (s->loop->now >= s->assign_at)
        assignment_update(s);
    links_count_fetchers(s);
    for (size_t i = 0; i < r->count; i++) {
        peer *p = r->peers[i];
        const served_client *c = serve_client(s, p);
        if (s->loop->now - c->told_at > SURPLUS_STREAMS_MS)
            streams_trim(&p->streams, p->stream_limit);
        relays_tend_relay(s, p, false);
        answers_reconsider(s, p);
        if (c->delivery.waiting)
            answers_try(s, p);
        relays_tend_follower(s, p);
    }
    sending_tick(s);
}
