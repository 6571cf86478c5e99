#include "delivery/joining.h"

/* The hub sends this many deltas that a relay lacks, since a snapshot makes an engine reload. */
#define MOST_STEPS_FROM_HUB 2
/* Up to this version, the steps from the base cost about as much as one delta over them all. */
#define MOST_STEPS_FROM_BASE 4
#define MOST_STEPS_AFTER_SNAPSHOT 8
/* The steps after a cumulative delta may add this share of its size. */
#define STALE_SHARE 4
/* From a bucket they cost the uplink nothing, so they may take this many times its size. */
#define STALE_TIMES_IN_BUCKET 2

static join_step fetch(file_key key, parcel_source via) {
    return (join_step){JOIN_FETCH, key, via};
}

static join_step from_hub(join_action action) {
    return (join_step){action, .via = VIA_HUB};
}

static const join_step wait_for_relay = {JOIN_WAIT, .via = VIA_RELAY},
                       take_snapshot = {JOIN_SNAPSHOT, .via = VIA_RELAY};

static bool holds_base(const catalog *c, const route_request *r) {
    const catalog_entry *base = catalog_base(c);
    return base && r->digest && digest_equal(r->digest, &base->version.digest);
}

/* A download of the base is worth its time only if it spares the hub most of an anchor. */
static bool can_get_base(const catalog *c, const join_request *j) {
    const catalog_entry *base = catalog_base(c);
    return base && (j->base == BASE_AT_HAND || holds_base(c, &j->route) ||
                    (j->base == BASE_FETCHABLE && base->origin.repository[0] &&
                     j->cumulative_bytes < catalog_base_bytes(c) / 2));
}

/* Then only a cumulative delta has to go up, and not an anchor. */
static bool starts_from_bucket(const catalog *c, const join_request *j, file_key anchor) {
    return j->bucket && catalog_base(c) && contents_find(j->bucket, PARCEL_ANCHOR, 0) &&
           !contents_find(j->bucket, PARCEL_ANCHOR, anchor.to.number) &&
           j->cumulative_bytes < catalog_base_bytes(c) / 2;
}

static join_step without_relay(const catalog *c, const join_request *j, file_key next) {
    const route_request *r = &j->route;
    if (!j->is_starting || !j->hub_can_derive || key_is_layout(&next))
        return fetch(next, VIA_HUB);
    if (holds_base(c, r) && r->number == 0 &&
        (key_is_anchor(&next) || r->goal > MOST_STEPS_FROM_BASE))
        return from_hub(JOIN_CUMULATIVE);
    if (key_is_anchor(&next) && can_get_base(c, j))
        return from_hub(JOIN_BASE);
    if (key_is_anchor(&next) && starts_from_bucket(c, j, next))
        return fetch(key_of_anchor(&catalog_base(c)->version), VIA_HUB);
    return fetch(next, VIA_HUB);
}

static join_step choose_start(const catalog *c, const join_request *j, file_key anchor) {
    const relay_view *relay = j->relay;
    const catalog_entry *shared = catalog_find(c, relay->anchor);
    /* After the base and a cumulative delta, the relay has no steps to pass on. */
    const bool relay_will_leap =
        relay->anchor == 0 && j->hub_can_derive && j->route.goal > MOST_STEPS_FROM_BASE;
    if (shared && !relay_will_leap && relay->anchor > j->route.number &&
        catalog_find_file(c, key_of_anchor(&shared->version)))
        return fetch(key_of_anchor(&shared->version), VIA_RELAY);
    if (relay->is_ready)
        return take_snapshot;
    return relay->is_stuck ? without_relay(c, j, anchor) : wait_for_relay;
}

static join_step choose_step(const catalog *c, const join_request *j, file_key step) {
    const relay_view *relay = j->relay;
    const int64_t held = entry_parent_number(catalog_find(c, step.to.number));
    const int64_t lacking =
        (int64_t)catalog_count_since(c, held) - (int64_t)catalog_count_since(c, relay->kept_from);
    const bool relay_is_about_to_ask = relay->is_ready && relay->reached == held;
    if (lacking <= 0 && (step.to.number <= relay->reached || relay_is_about_to_ask))
        return fetch(step, VIA_RELAY);
    /* One that has weights of its own does not wait for a relay's whole join. */
    if (j->is_starting && !relay->is_stuck &&
        (relay->is_ready ? lacking <= 0 : j->started_from_relay))
        return wait_for_relay;
    /* A second snapshot in a row could be as late as the first. */
    if (lacking > MOST_STEPS_FROM_HUB && relay->is_ready && !j->took_snapshot)
        return take_snapshot;
    return without_relay(c, j, step);
}

join_step joining_next(const catalog *c, const join_request *j) {
    file_key next;
    /* At this bandwidth the quickest route is the one of fewest bytes, which spares the hub most.
     */
    route_request route = j->route;
    route.bandwidth = j->is_starting ? 1 : route.bandwidth;
    const route_verdict verdict = route_find(c, &route, &next);
    if (verdict != ROUTE_FETCH)
        return from_hub(verdict == ROUTE_ARRIVED ? JOIN_ARRIVED : JOIN_UNREACHABLE);
    if (!j->relay || key_is_layout(&next))
        return without_relay(c, j, next);
    if (!key_is_anchor(&next))
        return choose_step(c, j, next);
    /* Steps that are on the LAN are better than any anchor. */
    const catalog_entry *child = catalog_child(c, j->route.number);
    if (child && j->route.digest && j->route.number != SPW_NO_VERSION &&
        digest_equal(&child->version.parent, j->route.digest) &&
        (j->took_snapshot || (j->relay->is_ready && j->relay->kept_from <= j->route.number)) &&
        catalog_bytes_since(c, j->route.number) != UINT64_MAX)
        return choose_step(c, j, key_of_step(&child->version));
    return choose_start(c, j, next);
}

parcel_source joining_source_of_upload(const catalog *c, const relay_view *relay) {
    return relay && relay->reached >= catalog_head_number(c) ? VIA_RELAY : VIA_HUB;
}

bool joining_snapshot_is_fresh(const catalog *c, const relay_view *relay, int64_t number) {
    return catalog_count_since(c, number) <= MOST_STEPS_AFTER_SNAPSHOT &&
           relay->kept_from <= number && catalog_bytes_since(c, number) != UINT64_MAX;
}

bool joining_cumulative_is_fresh(const catalog *c, int64_t number, uint64_t bytes,
                                 bool has_bucket) {
    return catalog_bytes_since(c, number) <=
           (has_bucket ? bytes * STALE_TIMES_IN_BUCKET : bytes / STALE_SHARE);
}
