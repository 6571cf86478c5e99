#include "hub/serve/serve.h"

#include "delivery/route.h"

#include <inttypes.h>

#define LOG_SHORTAGE_EVERY_MS 3600000

static void forget_delivery(delivery *d) {
    parcel_release(&d->opening);
    parcel_release(&d->parcel);
}

void serve_on_join(serving *s, const peer *p) {
    const uint32_t parts = peer_publishes(p) ? (uint32_t)max_u64(p->hello.parts, 1) : 0;
    s->clients[p->slot] =
        (served_client){.source = {.number = p->number,
                                   .region = p->hello.region,
                                   .offers_relay = p->hello.offers_relay,
                                   .publisher_parts = parts,
                                   .wanted_streams = p->hello.streams},
                        .report = {.active = HOLDING_NOTHING, .staged = SPW_NO_VERSION},
                        .sync_ms = -1};
    s->assign_at = 0;
}

static void outdate_passes(serving *s, uint64_t relay_number) {
    const peer *relay = roster_find_number(s->roster, relay_number);
    if (relay)
        s->clients[relay->slot].passes_outdated = true;
}

void serve_on_leave(serving *s, const peer *p) {
    outdate_passes(s, s->clients[p->slot].told_relay);
    forget_delivery(&s->clients[p->slot].delivery);
    s->assign_at = 0;
}

void serve_close(serving *s) {
    for (size_t i = 0; i < MAX_PEERS; i++)
        forget_delivery(&s->clients[i].delivery);
}

static int64_t sync_time(const serving *s, int64_t number) {
    const size_t at = (size_t)number % TIMED_UPLOADS;
    const bool timed = s->uploads[at].began_at && s->uploads[at].number == number;
    return timed ? s->loop->now - s->uploads[at].began_at : -1;
}

void serve_on_message(serving *s, const peer *p, const message *m) {
    served_client *c = &s->clients[p->slot];
    delivery *d = &c->delivery;
    if (m->type == MSG_NEED) {
        if (m->need.last_failed && d->parcel && d->parcel != s->upload->parcel)
            storage_suspect(s->storage, d->key);
        forget_delivery(d);
        *d = (delivery){.waiting = true, .need = m->need};
    } else if (m->type == MSG_REPORT) {
        if (m->report.staged != c->report.staged)
            c->sync_ms = sync_time(s, m->report.staged);
        if (m->report.failure[0] && strcmp(m->report.failure, c->report.failure) != 0)
            log_line(s->log, "on %s, %s", p->hello.name, m->report.failure);
        if (m->report.relay_room != c->source.relay_room)
            s->assign_at = 0;
        c->source.relay_room = m->report.relay_room;
        c->report = m->report;
    } else {
        sources_avoid(&c->source, m->relay_failed, s->loop->now);
        c->source_told = false;
        s->assign_at = 0;
    }
}

/* ---- Sources --------------------------------------------------------------------------------- */

static void tell_source(serving *s, peer *p) {
    served_client *c = &s->clients[p->slot];
    if (c->source_told && c->told_relay == c->source.relay &&
        c->told_streams == c->source.hub_streams &&
        c->told_relay_streams == c->source.relay_streams)
        return;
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
            outdate_passes(s, c->told_relay);
            outdate_passes(s, c->source.relay);
        }
    }
    for (size_t i = 0; i < r->count; i++) {
        served_client *c = &s->clients[r->peers[i]->slot];
        if (c->passes_outdated && peer_has(r->peers[i], FEATURE_PASSES))
            send_passes(s, r->peers[i]);
        c->passes_outdated = false;
    }
}

static void assign_sources(serving *s) {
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

/* ---- Answering a NEED ------------------------------------------------------------------------ */

/* Takes over the reference. */
static void offer(const serving *s, const peer *p, delivery *d, parcel *offered, file_key key) {
    const msg_offer said = {offered->id, parcel_kind_of(&key), storage_newest(s->storage)};
    *d = (delivery){
        .need = d->need, .parcel = offered, .key = key, .is_upload = offered == s->upload->parcel};
    peer_send(p, &(message){MSG_OFFER, .offer = said});
}

/* A follower that has the newest version gets the next while it is still arriving. */
static void answer_at_head(const serving *s, const peer *p, delivery *d) {
    const incoming_upload *u = s->upload;
    /* A seeded follower may already hold version 0, which is known only once it is committed. */
    const bool may_hold_it = u->number == 0 && d->need.held.any;
    if (peer_publishes(p) && !u->parcel) {
        peer_send(p, &(message){MSG_CURRENT, .current = storage_newest(s->storage)});
        d->waiting = false;
    } else if (!peer_publishes(p) && u->parcel && !parcel_failed(u->parcel) && !may_hold_it) {
        offer(s, p, d, parcel_retain(u->parcel), key_of_step(&(spw_version){.number = u->number}));
    }
}

static void refuse_target(const catalog *c, const peer *p, delivery *d) {
    message m = {.type = MSG_DENY};
    if (c->count)
        error_set(&m.deny, SPW_REFUSED,
                  "version %" PRId64 " is not there: it keeps versions %" PRId64 " to %" PRId64,
                  d->need.target, catalog_oldest_whole(c), catalog_head_number(c));
    else
        error_set(&m.deny, SPW_REFUSED, "no version has been published");
    peer_send(p, &m); /* The client hangs up on reading this. */
    d->waiting = false;
}

static void note_unreadable(serving *s, delivery *d) {
    if (key_is_layout(&d->key)) {
        d->need.held = HOLDING_NOTHING;
    } else {
        storage_suspect(s->storage, d->key);
        d->need.last_failed = true;
    }
    parcel_release(&d->opening);
}

static void find_answer(serving *s, const peer *p, delivery *d) {
    const catalog *c = &s->storage->catalog;
    const msg_need *n = &d->need;
    const bool follows = n->target == SPW_NO_VERSION;
    route_request request = {.digest = n->held.any ? &n->held.digest : NULL,
                             .number = n->held.version,
                             .goal = follows ? catalog_head_number(c) : n->target,
                             .bandwidth = n->bandwidth,
                             .decode_rate = n->decode_rate};
    if (request.number != request.goal)
        request.round_trip_us = conn_round_trip_us(p->control);
    const route_verdict verdict = route_find(c, &request, &d->key);
    if (verdict == ROUTE_FETCH)
        storage_fetch(s->storage, d->key, &d->opening, NULL); /* or the next turn tries again */
    else if (!follows)
        refuse_target(c, p, d);
    else if (verdict == ROUTE_ARRIVED || c->count == 0)
        answer_at_head(s, p, d);
}

static void answer(serving *s, const peer *p, delivery *d) {
    /* After a failure, the answer waits for the check of the file that is suspected. */
    if (!d->opening && !(d->need.last_failed && s->storage->has_suspect))
        find_answer(s, p, d);
    if (d->opening && parcel_failed(d->opening))
        note_unreadable(s, d);
    else if (d->opening && d->opening->opened)
        offer(s, p, d, d->opening, d->key);
}

/* ---- Sending --------------------------------------------------------------------------------- */

static void announce(serving *s, const peer *p, delivery *d) {
    const catalog_entry *entry = catalog_find(&s->storage->catalog, d->key.to.number);
    const bool under_way = d->parcel == s->upload->parcel;
    if (entry && d->is_upload)
        d->key = key_of_step(&entry->version);
    if (parcel_failed(d->parcel) || (!entry && !under_way)) {
        if (d->parcel->failure.status == SPW_IO && entry)
            storage_suspect(s->storage, d->key);
        upload_answer(p, d->parcel->id, NULL, &d->parcel->failure);
        parcel_release(&d->parcel);
        return;
    }
    parcel_announce(d->parcel, &d->announcer, p->control);
    if (!d->ended && d->announcer.finished && !under_way) {
        upload_answer(p, d->parcel->id, &entry->version, NULL);
        d->ended = true;
    }
}

static void note_upload(serving *s) {
    const incoming_upload *u = s->upload;
    const size_t at = (size_t)u->number % TIMED_UPLOADS;
    if (!u->parcel || s->uploads[at].began_at == u->began_at)
        return;
    s->uploads[at].number = u->number;
    s->uploads[at].began_at = u->began_at;
    yielding_on_upload(&s->yielding, u->number, u->began_at);
}

void serve_tick(serving *s) {
    const int64_t now = s->loop->now;
    if (now >= s->assign_at)
        assign_sources(s);
    note_upload(s);
    const bool cold_waits = now < yielding_ends_at(&s->yielding);
    for (size_t i = 0; i < s->roster->count; i++) {
        peer *p = s->roster->peers[i];
        delivery *d = &s->clients[p->slot].delivery;
        if (now - s->clients[p->slot].told_at > SURPLUS_STREAMS_MS)
            streams_trim(&p->streams, p->stream_limit);
        if (d->waiting)
            answer(s, p, d);
        if (d->parcel)
            announce(s, p, d);
        const bool is_live = d->parcel && transfer_is_live(&d->key, storage_newest(s->storage));
        if (is_live || !cold_waits ||
            (p->hello.offers_relay && yielding_spares_relay(p->streams.sending.sent_at, now)))
            streams_send(&p->streams, d->parcel);
        if (is_live && p->streams.sending.sent_at == now)
            yielding_on_live_sent(&s->yielding, now);
    }
}
