/* Answers each client's NEED with the next parcel on its way, and sees that parcel through. */
#include "hub/state.h"
#include "store/retention.h"
#include "store/route.h"

#include <inttypes.h>

/* Cold joins hold back for this long after a piece of the live version has been sent. */
#define YIELD_MS 250
/* A relay still gets a little this often, or its region would leave it as stalled. */
#define RELAY_TRICKLE_MS 1000

static bool is_upload(const hub *h, const parcel *p) {
    return p == h->intake.parcel;
}

static void suspect(hub *h, int64_t number, parcel_kind kind) {
    if (kind == PARCEL_LAYOUT || h->keeper.suspect != SPW_NO_VERSION)
        return;
    h->keeper.suspect = number;
    h->keeper.suspect_kind = kind == PARCEL_ANCHOR ? STORED_ANCHOR : STORED_DELTA;
}

void delivery_take_need(peer *p, const msg_need *n) {
    delivery *d = &p->delivery;
    if (n->last_failed && d->parcel && !is_upload(p->hub, d->parcel))
        suspect(p->hub, d->number, d->kind);
    parcel_release(&d->parcel);
    *d = (delivery){.waiting = true, .need = *n};
}

parcel *delivery_find_parcel(void *owner, uint64_t id) {
    parcel *p = ((peer *)owner)->delivery.parcel;
    return p && p->id == id ? p : NULL;
}

static void offer(peer *p, parcel *offered, parcel_kind kind, int64_t number) {
    delivery *d = &p->delivery;
    *d = (delivery){.need = d->need, .parcel = offered, .kind = kind, .number = number};
    const int64_t newest = store_head_number(&p->hub->store);
    conn_send(p->control, &(message){MSG_OFFER, .offer = {offered->id, kind, newest}});
}

/* For one who has the newest version: the next is passed on while it is still arriving. */
static void answer_at_head(peer *p) {
    const intake *in = &p->hub->intake;
    /* Whether a seed is the first version shows only once that is committed. */
    bool may_hold_it = in->number == 0 && p->delivery.need.held.any;
    if (p == p->hub->publisher && !in->parcel) {
        conn_send(p->control,
                  &(message){MSG_CURRENT, .current = store_head_number(&p->hub->store)});
        p->delivery.waiting = false;
    } else if (p != p->hub->publisher && in->parcel && !parcel_failed(in->parcel) && !may_hold_it) {
        offer(p, parcel_retain(in->parcel), in->number ? PARCEL_DELTA : PARCEL_ANCHOR, in->number);
    }
}

static void refuse_target(peer *p) {
    const store *s = &p->hub->store;
    spw_error why;
    if (s->count)
        error_set(&why, SPW_REFUSED,
                  "version %" PRId64 " is not there: it keeps versions %" PRId64 " to %" PRId64,
                  p->delivery.need.target, store_oldest_whole(s), store_head_number(s));
    else
        error_set(&why, SPW_REFUSED, "no version has been published");
    /* The client hangs up on reading this. */
    conn_send(p->control, &(message){MSG_DENY, .deny = why});
    p->delivery.waiting = false;
}

static void answer(peer *p) {
    hub *h = p->hub;
    msg_need *n = &p->delivery.need;
    if (n->last_failed && h->keeper.suspect != SPW_NO_VERSION)
        return;
    bool follows = n->target == SPW_NO_VERSION;
    route_request request = {.digest = n->held.any ? &n->held.digest : NULL,
                             .number = n->held.version,
                             .goal = follows ? store_head_number(&h->store) : n->target,
                             .bandwidth = n->bandwidth,
                             .decode_rate = n->decode_rate};
    if (request.number != request.goal)
        request.round_trip_us = conn_round_trip_us(p->control);
    route_step step = store_next_step(&h->store, &request);
    if (step.kind == ROUTE_NONE || step.kind == ROUTE_ARRIVED) {
        if (!follows)
            refuse_target(p);
        else if (step.kind == ROUTE_ARRIVED || h->store.count == 0)
            answer_at_head(p);
        return;
    }
    parcel_kind kind = step.kind == ROUTE_DELTA    ? PARCEL_DELTA
                       : step.kind == ROUTE_ANCHOR ? PARCEL_ANCHOR
                                                   : PARCEL_LAYOUT;
    parcel *found;
    spw_error err;
    if (shelf_get(h, step.number, kind, &found, &err) == SPW_OK) {
        offer(p, found, kind, step.number);
        h->loop.busy = true;
    } else if (kind == PARCEL_LAYOUT) {
        n->held = HOLDING_NOTHING;
    } else {
        suspect(h, step.number, kind);
        n->last_failed = true;
    }
}

static void see_through(peer *p) {
    delivery *d = &p->delivery;
    const store_entry *entry = store_find(&p->hub->store, d->number);
    if (!parcel_failed(d->parcel) && (entry || is_upload(p->hub, d->parcel))) {
        parcel_announce(d->parcel, &d->announcer, p->control);
        if (!d->ended && d->announcer.finished && !is_upload(p->hub, d->parcel)) {
            committed_send(p->control, d->parcel->id, &entry->version);
            d->ended = true;
        }
        return;
    }
    if (d->parcel->failure.status == SPW_IO && entry)
        suspect(p->hub, d->number, d->kind);
    withdrawn_send(p->control, d->parcel->id, &d->parcel->failure);
    parcel_release(&d->parcel);
}

static bool is_live(const peer *p) {
    const delivery *d = &p->delivery;
    return d->parcel && d->kind == PARCEL_DELTA && d->number >= store_head_number(&p->hub->store);
}

void delivery_settle(hub *h) {
    bool cold_yields =
        h->loop.now < h->cold_yields_until && h->loop.now - h->live_sent_at < YIELD_MS;
    for (size_t i = 0; i < h->peer_count; i++) {
        peer *p = h->peers[i];
        if (p->delivery.waiting)
            answer(p);
        if (p->delivery.parcel)
            see_through(p);
        bool trickles =
            p->hello.offers_relay && h->loop.now - p->streams.sending.sent_at >= RELAY_TRICKLE_MS;
        if (is_live(p) || !cold_yields || trickles)
            streams_send(&p->streams);
        if (is_live(p) && p->streams.sending.sent_at == h->loop.now)
            h->live_sent_at = h->loop.now;
    }
}

/* A client needs the file that it is fetching, and every delta after it. */
static void pin(hub *h) {
    int64_t deltas_from = INT64_MAX;
    for (size_t i = 0; i < h->store.count; i++)
        h->store.entries[i].pinned[STORED_ANCHOR] = false;
    for (size_t i = 0; i < h->peer_count; i++) {
        const delivery *d = &h->peers[i]->delivery;
        store_entry *entry = d->parcel ? store_find(&h->store, d->number) : NULL;
        if (!entry)
            continue;
        entry->pinned[STORED_ANCHOR] |= d->kind == PARCEL_ANCHOR;
        int64_t first = d->number + (d->kind != PARCEL_DELTA);
        deltas_from = first < deltas_from ? first : deltas_from;
    }
    for (store_entry *entry = h->store.entries; entry < h->store.entries + h->store.count; entry++)
        entry->pinned[STORED_DELTA] = entry->version.number >= deltas_from;
}

spw_status delivery_make_room(hub *h, bool urgent, spw_error *err) {
    pin(h);
    return store_make_room(&h->store, intake_bytes(&h->intake) + h->keeper.anchor_bytes, urgent,
                           err);
}
