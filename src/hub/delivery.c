/* Answers each client's NEED with the next parcel on its way, and sees that parcel through. */
#include "delivery/route.h"
#include "hub/state.h"
#include "store/retention.h"

#include <inttypes.h>

static bool is_upload(const hub *h, const parcel *p) {
    return p == h->intake.parcel;
}

static void suspect(hub *h, file_key key) {
    if (key_is_layout(&key) || h->keeper.has_suspect)
        return;
    h->keeper.has_suspect = true;
    h->keeper.suspect = key;
}

void delivery_take_need(peer *p, const msg_need *n) {
    delivery *d = &p->delivery;
    if (n->last_failed && d->parcel && !is_upload(p->hub, d->parcel))
        suspect(p->hub, d->key);
    parcel_release(&d->parcel);
    *d = (delivery){.waiting = true, .need = *n};
}

parcel *delivery_find_parcel(void *owner, uint64_t id) {
    parcel *p = ((peer *)owner)->delivery.parcel;
    return p && p->id == id ? p : NULL;
}

static void offer(peer *p, parcel *offered, file_key key) {
    delivery *d = &p->delivery;
    *d = (delivery){.need = d->need, .parcel = offered, .key = key};
    const int64_t newest = catalog_head_number(&p->hub->catalog);
    conn_send(p->control,
              &(message){MSG_OFFER, .offer = {offered->id, parcel_kind_of(&key), newest}});
}

/* For one who has the newest version: the next is passed on while it is still arriving. */
static void answer_at_head(peer *p) {
    const intake *in = &p->hub->intake;
    /* Whether a seed is the first version shows only once that is committed. */
    bool may_hold_it = in->number == 0 && p->delivery.need.held.any;
    if (p == p->hub->publisher && !in->parcel) {
        conn_send(p->control,
                  &(message){MSG_CURRENT, .current = catalog_head_number(&p->hub->catalog)});
        p->delivery.waiting = false;
    } else if (p != p->hub->publisher && in->parcel && !parcel_failed(in->parcel) && !may_hold_it) {
        offer(p, parcel_retain(in->parcel), key_of_step(&(spw_version){.number = in->number}));
    }
}

static void refuse_target(peer *p) {
    const catalog *s = &p->hub->catalog;
    spw_error why;
    if (s->count)
        error_set(&why, SPW_REFUSED,
                  "version %" PRId64 " is not there: it keeps versions %" PRId64 " to %" PRId64,
                  p->delivery.need.target, catalog_oldest_whole(s), catalog_head_number(s));
    else
        error_set(&why, SPW_REFUSED, "no version has been published");
    /* The client hangs up on reading this. */
    conn_send(p->control, &(message){MSG_DENY, .deny = why});
    p->delivery.waiting = false;
}

static void answer(peer *p) {
    hub *h = p->hub;
    msg_need *n = &p->delivery.need;
    if (n->last_failed && h->keeper.has_suspect)
        return;
    bool follows = n->target == SPW_NO_VERSION;
    route_request request = {.digest = n->held.any ? &n->held.digest : NULL,
                             .number = n->held.version,
                             .goal = follows ? catalog_head_number(&h->catalog) : n->target,
                             .bandwidth = n->bandwidth,
                             .decode_rate = n->decode_rate};
    if (request.number != request.goal)
        request.round_trip_us = conn_round_trip_us(p->control);
    file_key next;
    const route_verdict verdict = route_find(&h->catalog, &request, &next);
    if (verdict != ROUTE_FETCH) {
        if (!follows)
            refuse_target(p);
        else if (verdict == ROUTE_ARRIVED || h->catalog.count == 0)
            answer_at_head(p);
        return;
    }
    parcel *found;
    spw_error err;
    if (shelf_get(h, next, &found, &err) == SPW_OK) {
        offer(p, found, next);
        h->loop.busy = true;
    } else if (key_is_layout(&next)) {
        n->held = HOLDING_NOTHING;
    } else {
        suspect(h, next);
        n->last_failed = true;
    }
}

static void see_through(peer *p) {
    delivery *d = &p->delivery;
    const catalog_entry *entry = catalog_find(&p->hub->catalog, d->key.to.number);
    if (entry && parcel_kind_of(&d->key) == (entry->version.number ? PARCEL_DELTA : PARCEL_ANCHOR))
        d->key = key_of_step(&entry->version);
    if (!parcel_failed(d->parcel) && (entry || is_upload(p->hub, d->parcel))) {
        parcel_announce(d->parcel, &d->announcer, p->control);
        if (!d->ended && d->announcer.finished && !is_upload(p->hub, d->parcel)) {
            committed_send(p->control, d->parcel->id, &entry->version);
            d->ended = true;
        }
        return;
    }
    if (d->parcel->failure.status == SPW_IO && entry)
        suspect(p->hub, d->key);
    withdrawn_send(p->control, d->parcel->id, &d->parcel->failure);
    parcel_release(&d->parcel);
}

static bool is_live(const peer *p) {
    return p->delivery.parcel &&
           transfer_is_live(&p->delivery.key, catalog_head_number(&p->hub->catalog));
}

void delivery_settle(hub *h) {
    bool cold_yields = h->loop.now < yielding_ends_at(&h->yielding);
    for (size_t i = 0; i < h->peer_count; i++) {
        peer *p = h->peers[i];
        if (p->delivery.waiting)
            answer(p);
        if (p->delivery.parcel)
            see_through(p);
        bool trickles =
            p->hello.offers_relay && yielding_spares_relay(p->streams.sending.sent_at, h->loop.now);
        if (is_live(p) || !cold_yields || trickles)
            streams_send(&p->streams);
        if (is_live(p) && p->streams.sending.sent_at == h->loop.now)
            yielding_on_live_sent(&h->yielding, h->loop.now);
    }
}

spw_status delivery_make_room(hub *h, bool urgent, spw_error *err) {
    retention_unpin_all(&h->catalog);
    for (size_t i = 0; i < h->peer_count; i++)
        if (h->peers[i]->delivery.parcel)
            retention_pin(&h->catalog, h->peers[i]->delivery.key);
    buffer removals = {0};
    const uint64_t extra = intake_bytes(&h->intake) + h->keeper.anchor_bytes;
    spw_status status = retention_make_room(&h->catalog, extra, urgent, &removals, err);
    store_remove(&h->store, (const removal *)removals.data, removals.size / sizeof(removal));
    buffer_free(&removals);
    return status;
}
