/* Chooses each host's next file by the hub's own rules, and models the files that are made for
 * joiners. A relay is never stuck here, and no file fails. */
#include "sim/world.h"

static const wan_sync *sync_of(const world *w) {
    return &w->scenario->wan->sync;
}

static bool is_fetching(const transfer *t) {
    return t->state > TRANSFER_WAITING;
}

static int64_t reached_by(const transfer *t) {
    return is_fetching(t)                 ? (int64_t)t->version
           : t->held == LEDGER_NO_VERSION ? SPW_NO_VERSION
                                          : (int64_t)t->held;
}

static int64_t kept_from(const world *w, const transfer *t) {
    const sim_scenario *s = w->scenario;
    const int64_t reached = reached_by(t);
    size_t kept = 0;
    while (reached - (int64_t)kept > (int64_t)t->started_at_version &&
           relay_keeps(kept + 1, (kept + 1) * s->delta_bytes, s->dense_bytes))
        kept++;
    return reached - (int64_t)kept;
}

bool joins_relay_has_step(const world *w, const host *relay, const file_key *step) {
    return sync_of(w)->joins && step->from.number + 1 == step->to.number && !key_is_anchor(step) &&
           step->to.number <= reached_by(&relay->transfer) &&
           step->from.number >= kept_from(w, &relay->transfer);
}

static relay_view view_of(const world *w, const host *relay) {
    const transfer *t = &relay->transfer;
    return (relay_view){.is_ready = relay->recipient.is_ready,
                        .reached = reached_by(t),
                        .kept_from = kept_from(w, t),
                        .anchor = t->anchor_kept_for ? t->anchor : SPW_NO_VERSION};
}

/* ---- The base model -------------------------------------------------------------------------- */

static base_access access_to_base(const world *w, const host *h) {
    const wan_region *region = region_of(w, h);
    const double hub_rate = link_goodput(fmin(region->bandwidth, w->scenario->wan->uplink));
    return base_is_quicker(w->scenario->dense_bytes, link_goodput(region->cdn_bandwidth),
                           (double)w->scenario->anchor_bytes / hub_rate)
               ? BASE_FETCHABLE
               : BASE_UNAVAILABLE;
}

/* A region's downloads take turns, and loading one takes as long as decoding an anchor. */
int64_t joins_fetch_base_ms(world *w, const host *h) {
    double own = 0,
           *free_at = region_of(w, h)->is_lone ? &own : &w->wan.cdn_free_at[h->place->region];
    *free_at = fmax(*free_at, (double)w->now) + 1000 * (double)w->scenario->dense_bytes /
                                                    link_goodput(region_of(w, h)->cdn_bandwidth);
    return llround(*free_at) - w->now + sync_of(w)->anchor_decode_ms;
}

uint64_t joins_cumulative_bytes(const world *w, int64_t version) {
    return min_u64(sync_of(w)->cumulative_bytes, (uint64_t)version * w->scenario->delta_bytes);
}

/* ---- Choosing -------------------------------------------------------------------------------- */

/* As in the hub, none is begun while an upload is under way. */
static bool make_file(const world *w, made_file *f, bool is_fresh) {
    if (!is_fresh && w->wan.newest != w->hub.head)
        return false;
    if (!is_fresh)
        *f = (made_file){true, (int64_t)w->hub.head, w->now};
    return true;
}

static void take_made_file(const world *w, transfer *t, const made_file *f, int64_t ms) {
    const spw_version v = store_model_version(w, f->version);
    t->file = key_of_anchor(&v);
    t->made_from = f->began_at;
    t->made_until = f->began_at + ms;
}

static bool take_snapshot(const world *w, transfer *t, host *relay) {
    made_file *f = &relay->transfer.snapshot;
    const relay_view view = view_of(w, relay);
    if (!make_file(w, f,
                   f->exists && joining_snapshot_is_fresh(&w->hub.catalog, &view, f->version)))
        return false;
    take_made_file(w, t, f, sync_of(w)->anchor_encode_ms);
    t->kind = PARCEL_SNAPSHOT;
    t->size = (double)w->scenario->anchor_bytes;
    return true;
}

bool joins_make_cumulative(world *w) {
    made_file *f = &w->wan.cumulative;
    return make_file(w, f,
                     f->exists && joining_cumulative_is_fresh(&w->hub.catalog, f->version,
                                                              joins_cumulative_bytes(w, f->version),
                                                              sync_of(w)->bucket));
}

int64_t joins_cumulative_ms(const world *w) {
    return sync_of(w)->anchor_decode_ms + sync_of(w)->anchor_encode_ms;
}

static bool take_cumulative(world *w, transfer *t) {
    const made_file *f = &w->wan.cumulative;
    if (!joins_make_cumulative(w))
        return false;
    take_made_file(w, t, f, joins_cumulative_ms(w));
    t->kind = PARCEL_CUMULATIVE;
    t->file.from = (spw_version_id){0, weights_of(0).digest};
    t->size = (double)joins_cumulative_bytes(w, f->version);
    return true;
}

static void take_file(const world *w, transfer *t, file_key key) {
    t->file = key;
    t->kind = key_is_anchor(&key) ? PARCEL_ANCHOR : PARCEL_DELTA;
    t->size = (double)store_model_bytes(w, &key);
}

static bool take_step(world *w, host *h, host *relay, const join_step *step) {
    transfer *t = &h->transfer;
    const spw_version base = store_model_version(w, 0);
    if (relay && step->action == JOIN_SNAPSHOT)
        return take_snapshot(w, t, relay);
    if (step->action == JOIN_CUMULATIVE)
        return take_cumulative(w, t);
    if (step->action == JOIN_BASE) {
        t->file = key_of_layout(&base);
        t->kind = PARCEL_BASE;
        t->size = 0;
    } else if (step->action != JOIN_WAIT) {
        take_file(w, t,
                  step->action == JOIN_FETCH ? step->file : store_model_next_file(w, h, t->held));
    }
    return step->action != JOIN_WAIT;
}

bool joins_choose(world *w, host *h) {
    transfer *t = &h->transfer;
    const catalog *c = &w->hub.catalog;
    t->made_until = 0;
    if (!sync_of(w)->joins) {
        take_file(w, t, store_model_next_file(w, h, t->held));
        t->bypassing &= !relay_is_worth_asking((int64_t)t->held, (int64_t)w->hub.head);
        return true;
    }
    flows_assign_sources(w);
    host *relay = h->recipient.relay ? map_get(&w->hosts_by_id, h->recipient.relay) : NULL;
    const relay_view view = relay ? view_of(w, relay) : (relay_view){0};
    const made_file *last = &w->wan.cumulative;
    spw_digest own;
    const join_request request = {
        .route = store_model_request(w, h, t->held, &own),
        .is_starting = h->staged == LEDGER_NO_VERSION,
        .base = access_to_base(w, h),
        .took_snapshot = t->took_snapshot,
        .relay = relay ? &view : NULL,
        .started_from_relay = h->recipient.joined_from == h->recipient.relay,
        .hub_can_derive = true,
        .cumulative_bytes = last->exists ? joins_cumulative_bytes(w, last->version) : 0,
        .bucket = sync_of(w)->bucket ? &w->wan.bucket.contents : NULL};
    join_step step = joining_next(c, &request);
    if (step.action == JOIN_ARRIVED)
        step.via = joining_source_of_upload(c, request.relay);
    if (!take_step(w, h, relay, &step))
        return false;
    t->bypassing = step.via == VIA_HUB;
    t->anchor_kept_for -= t->anchor_kept_for > 0;
    t->may_be_bettered = false;
    if (t->kind == PARCEL_DELTA)
        return true;
    t->may_be_bettered = t->bypassing && !view.is_ready;
    t->took_snapshot |= t->kind == PARCEL_SNAPSHOT;
    t->anchor = t->file.to.number;
    t->started_at_version = (uint64_t)t->anchor;
    t->anchor_kept_for = t->kind == PARCEL_ANCHOR ? RELAY_SHARES_ANCHOR_FOR : 0;
    h->recipient.joined_from = t->bypassing ? 0 : h->recipient.relay;
    return true;
}
