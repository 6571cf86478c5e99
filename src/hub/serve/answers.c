#include "hub/serve/answers.h"

#include "hub/serve/links.h"
#include "hub/serve/relays.h"

#include <inttypes.h>
#include <stdio.h>

/* ---- Offers ---------------------------------------------------------------------------------- */

static uint64_t anchor_bytes(const catalog *c) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    return anchor ? anchor->bytes : 0;
}

static uint64_t expected_bytes(const serving *s, const delivery *d) {
    const catalog *c = &s->storage->catalog;
    const catalog_file *stored = catalog_find_file(c, d->key);
    if (d->parcel && d->parcel->sealed)
        return d->parcel->size;
    return d->kind == PARCEL_SNAPSHOT                    ? anchor_bytes(c)
           : d->kind == PARCEL_CUMULATIVE                ? s->deriver->cumulative_bytes
           : stored                                      ? stored->bytes
           : storage_is_retired_base(s->storage, d->key) ? c->base_bytes
                                                         : 0;
}

/* The least that a follower has measured straight from the hub, since others may be on its LAN. */
static uint64_t least_bandwidth(const serving *s) {
    uint64_t least = 0;
    for (size_t i = 0; i < s->roster->count; i++) {
        const served_client *c = serve_client(s, s->roster->peers[i]);
        const uint64_t rate = c->delivery.need.bandwidth;
        if (rate && !c->told_relay && !c->source.joined_from && !c->source.publisher_parts)
            least = least ? min_u64(least, rate) : rate;
    }
    return least;
}

static void describe(const serving *s, const delivery *d, msg_offer *out) {
    const catalog *c = &s->storage->catalog;
    const uint64_t later = d->kind == PARCEL_BASE ? s->deriver->cumulative_bytes
                                                  : catalog_bytes_since(c, d->key.to.number);
    out->via = d->via;
    out->bytes = expected_bytes(s, d);
    out->later_bytes = later == UINT64_MAX ? 0 : later;
    out->dense_bytes = d->version.dense_bytes;
    if (d->kind != PARCEL_BASE)
        return;
    out->origin = catalog_base(c)->origin;
    out->anchor_bytes = anchor_bytes(c);
    out->hub_bandwidth = least_bandwidth(s);
}

static void note_offer(const serving *s, const peer *p, served_client *c) {
    delivery *d = &c->delivery;
    const peer *relay = relays_find(s, p);
    d->waiting = d->awaits_relay = false;
    c->sent_before = p->streams.sending.bytes;
    c->anchor_kept_for -= c->anchor_kept_for > 0;
    if (!delivery_is_a_start(d))
        return;
    d->may_be_bettered = d->via == VIA_HUB && !(relay && serve_client(s, relay)->source.is_ready);
    c->source.joined_from = d->via == VIA_HUB ? 0 : c->told_relay;
    c->took_snapshot |= d->kind == PARCEL_SNAPSHOT;
    c->anchors_in_a_row +=
        d->kind == PARCEL_ANCHOR && (!c->anchors_in_a_row || c->anchor != d->key.to.number);
    c->anchor = d->key.to.number;
    c->anchor_kept_for = d->kind == PARCEL_ANCHOR ? RELAY_SHARES_ANCHOR_FOR : 0;
}

/* The delivery has its parcel or snapshot, its key, its kind and its source. */
static void offer(serving *s, const peer *p) {
    served_client *c = &s->clients[p->slot];
    delivery *d = &c->delivery;
    /* A relay of the first release may have the file too, and only it can say. */
    if (c->told_relay && !relays_find(s, p) && d->kind <= PARCEL_LAYOUT)
        d->via = VIA_UNKNOWN;
    note_offer(s, p, c);
    msg_offer said = {.parcel = d->parcel ? d->parcel->id : d->snapshot,
                      .kind = d->kind,
                      .newest = storage_newest(s->storage)};
    if (peer_has(p, FEATURE_JOINS))
        describe(s, d, &said);
    if (links_choose(s, p))
        said.via = VIA_BUCKET;
    peer_send(p, &(message){MSG_OFFER, .offer = said});
}

static void offer_derived(serving *s, const peer *p, parcel_kind kind, const derived_file *f) {
    delivery *d = &s->clients[p->slot].delivery;
    if (!f)
        return;
    const spw_version *base = &catalog_base(&s->storage->catalog)->version;
    d->parcel = parcel_retain(f->parcel);
    d->version = f->leads_to;
    d->key = (file_key){{0, base->digest}, {d->version.number, d->version.digest}};
    d->kind = kind;
    offer(s, p);
}

static void offer_snapshot(serving *s, const peer *p, const relay_snapshot *snap) {
    delivery *d = &s->clients[p->slot].delivery;
    if (!snap)
        return;
    d->snapshot = snap->id;
    d->version = snap->version;
    d->key = key_of_anchor(&snap->version);
    d->kind = PARCEL_SNAPSHOT;
    offer(s, p);
}

/* ---- At the newest version ------------------------------------------------------------------- */

/* Whether version 0 is a seed's weights, or its repository's, is known only once it is committed.
 */
static bool awaits_version_0(const serving *s, const peer *p) {
    const msg_need *n = &serve_client(s, p)->delivery.need;
    return n->held.any || (n->base == BASE_FETCHABLE && s->upload->origin.repository[0]);
}

static bool may_not_need_upload(const serving *s, const peer *p, const peer *relay) {
    return s->upload->number == 0 &&
           (serve_client(s, p)->delivery.need.held.any || awaits_version_0(s, relay ? relay : p));
}

/* A follower that has the newest version gets the next while it is still arriving. */
static void answer_at_head(serving *s, const peer *p) {
    const incoming_upload *u = s->upload;
    served_client *c = &s->clients[p->slot];
    delivery *d = &c->delivery;
    c->joined_at = c->joined_at ? c->joined_at : s->loop->now;
    c->took_snapshot = false;
    c->anchors_in_a_row = 0;
    if (peer_publishes(p) && !u->parcel) {
        peer_send(p, &(message){MSG_CURRENT, .current = storage_newest(s->storage)});
        d->waiting = false;
    }
    if (peer_publishes(p) || !upload_under_way(u) || parcel_failed(u->parcel))
        return;
    const peer *relay = relays_find(s, p);
    if (may_not_need_upload(s, p, relay))
        return;
    d->parcel = parcel_retain(u->parcel);
    d->key = key_of_step(&(spw_version){.number = u->number});
    d->kind = parcel_kind_of(&d->key);
    const relay_view view = relay ? relays_view(s, relay) : (relay_view){0};
    d->via = joining_source_of_upload(&s->storage->catalog, relay ? &view : NULL);
    d->is_upload = true;
    offer(s, p);
}

/* ---- Behind it ------------------------------------------------------------------------------- */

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

static void tell_of_wait(const peer *p, delivery *d, const peer *relay) {
    message m = {.type = MSG_NOTICE};
    if (!d->awaits_relay && !d->need.held.any) {
        snprintf(m.notice, sizeof m.notice,
                 "joining: waiting for the relay %s, which fetches the model for this region",
                 relay->hello.name);
        peer_send(p, &m);
    }
    d->awaits_relay = true;
}

static join_step choose(const serving *s, const peer *p) {
    const catalog *c = &s->storage->catalog;
    const served_client *client = serve_client(s, p);
    const msg_need *n = &client->delivery.need;
    const bool follows = n->target == SPW_NO_VERSION;
    join_request request = {
        .route = {.digest = n->held.any ? &n->held.digest : NULL,
                  .number = n->held.version,
                  .goal = follows ? catalog_head_number(c) : n->target,
                  .bandwidth = n->bandwidth,
                  .decode_rate = n->decode_rate},
        .is_starting = follows && !peer_publishes(p) && client_is_starting(client),
        .base = n->base,
        .took_snapshot = client->took_snapshot,
        .hub_can_derive = peer_has(p, FEATURE_JOINS) && deriver_is_working(s->deriver),
        .cumulative_bytes = s->deriver->cumulative_bytes,
        .bucket = links_bucket_for(s, p)};
    if (request.route.number == request.route.goal)
        return joining_next(c, &request);
    request.route.round_trip_us = conn_round_trip_us(p->control);
    const peer *relay = follows ? relays_find(s, p) : NULL;
    const relay_view view = relay ? relays_view(s, relay) : (relay_view){0};
    request.relay = relay ? &view : NULL;
    request.started_from_relay = client->source.joined_from == client->told_relay;
    return joining_next(c, &request);
}

/* A follower may have a version that was lost with the last hub. Its publisher will send that again
 * under a new number, and the follower then need not go back and forth. */
static bool is_ahead_of_successor(const serving *s, const peer *p, const msg_need *n) {
    return !peer_publishes(p) && n->target == SPW_NO_VERSION &&
           n->held.version > storage_newest(s->storage) && storage_is_successor(s->storage);
}

static bool run_has_integers(const serving *s) {
    const catalog *c = &s->storage->catalog;
    bool found = s->upload->offer.has_integers;
    for (size_t i = c->count; !found && i-- > 0;)
        found = c->entries[i].has_integers;
    return found;
}

/* It would take such a delta for damage, and ask for it again and again. */
static void refuse_old_client(const serving *s, const peer *p, delivery *d) {
    message m = {.type = MSG_DENY};
    error_set(&m.deny, SPW_REFUSED,
              "the deltas of this run's quantized weights need a newer Sparrow: install the hub's "
              "release on %s",
              p->hello.name);
    log_line(s->log, "%s", m.deny.message);
    peer_send(p, &m); /* The client hangs up on reading this. */
    d->waiting = false;
}

static void find_answer(serving *s, const peer *p, delivery *d) {
    const catalog *c = &s->storage->catalog;
    if (!peer_has(p, FEATURE_INTEGERS) && run_has_integers(s)) {
        refuse_old_client(s, p, d);
        return;
    }
    if (is_ahead_of_successor(s, p, &d->need))
        return;
    const join_step step = choose(s, p);
    d->via = step.via;
    /* If a file cannot be had now, the next turn tries again. */
    if (step.action == JOIN_FETCH)
        storage_fetch(s->storage, d->key = step.file, &d->opening, NULL);
    else if (step.action == JOIN_WAIT)
        tell_of_wait(p, d, relays_find(s, p));
    else if (step.action == JOIN_SNAPSHOT)
        offer_snapshot(s, p, relays_get_snapshot(s, relays_find(s, p)));
    else if (step.action == JOIN_BASE)
        offer_derived(s, p, PARCEL_BASE, deriver_get_excerpt(s->deriver, d->need.lacking));
    else if (step.action == JOIN_CUMULATIVE)
        offer_derived(s, p, PARCEL_CUMULATIVE, deriver_get_cumulative(s->deriver));
    else if (d->need.target != SPW_NO_VERSION)
        refuse_target(c, p, d);
    else if (step.action == JOIN_ARRIVED || c->count == 0)
        answer_at_head(s, p);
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

void answers_try(serving *s, const peer *p) {
    delivery *d = &s->clients[p->slot].delivery;
    s->clients[p->slot].progress_at = s->loop->now;
    /* After a failure, the answer waits for the check of the file that is suspected. */
    if (!d->opening && !(d->need.last_failed && s->storage->has_suspect))
        find_answer(s, p, d);
    if (d->opening && parcel_failed(d->opening)) {
        note_unreadable(s, d);
    } else if (d->opening && d->opening->opened) {
        d->parcel = d->opening;
        d->opening = NULL;
        d->kind = parcel_kind_of(&d->key);
        d->is_upload = d->parcel == upload_under_way(s->upload);
        offer(s, p);
    }
}

void answers_reconsider(serving *s, const peer *p) {
    delivery *d = &s->clients[p->slot].delivery;
    const peer *relay = d->parcel && d->may_be_bettered && d->need.target == SPW_NO_VERSION
                            ? relays_find(s, p)
                            : NULL;
    /* A relay that has failed it before would only interrupt it again. */
    if (!relay || !serve_client(s, relay)->source.is_ready ||
        sources_has_failed(&serve_client(s, p)->source, relay->number))
        return;
    spw_error why;
    error_set(&why, SPW_CANCELLED, "the relay %s is nearer", relay->hello.name);
    upload_answer(p, d->parcel->id, NULL, &why);
    parcel_release(&d->parcel);
}
