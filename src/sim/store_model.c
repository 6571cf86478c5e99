/* The hub's catalog, kept by the real rules of retention, and the real routes through it. Anchors
 * take no time to write. */
#include "delivery/route.h"
#include "sim/world.h"
#include "store/retention.h"

spw_version store_model_version(const world *w, int64_t number) {
    return (spw_version){.number = number,
                         .digest = weights_of((uint64_t)number).digest,
                         .parent = weights_of((uint64_t)number - 1).digest,
                         .dense_bytes =
                             max_u64(w->scenario->dense_bytes, w->scenario->anchor_bytes)};
}

static bool make_room(world *w, uint64_t bytes, bool urgent) {
    catalog *c = &w->hub.catalog;
    retention_unpin_all(c);
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++)
        if (h->transfer.state > TRANSFER_WAITING && h->transfer.kind != PARCEL_BASE &&
            h->transfer.kind != PARCEL_SNAPSHOT &&
            !(c->base_bytes && h->transfer.file.to.number == 0))
            retention_pin(c, h->transfer.file);
    return retention_make_room(c, bytes, urgent, NULL, NULL) == SPW_OK;
}

void store_model_commit(world *w, uint64_t number) {
    const sim_scenario *s = w->scenario;
    catalog *c = &w->hub.catalog;
    const spw_version v = store_model_version(w, (int64_t)number);
    const uint64_t bytes = number ? s->delta_bytes : s->anchor_bytes;
    /* Each region says whether it can reach that repository. */
    const catalog_entry entry = {.version = v, .origin.repository = "base"};
    /* A real hub would fail if there is no room. The simulated disk just grows. */
    make_room(w, bytes, true);
    if (!world_allocated(w, catalog_add(c, &entry, NULL) == SPW_OK &&
                                catalog_add_file(c, key_of_step(&v), bytes, NULL) == SPW_OK))
        return;
    if (number == 0)
        bucket_model_open(w);
    const anchor_need due = retention_anchor_need(c);
    if (due == ANCHOR_NOT_DUE ||
        (!make_room(w, retention_anchor_estimate(c), due == ANCHOR_URGENT) && due != ANCHOR_URGENT))
        return;
    world_allocated(w, catalog_add_file(c, key_of_anchor(&v), s->anchor_bytes, NULL) == SPW_OK);
}

route_request store_model_request(const world *w, const host *h, uint64_t held, spw_digest *own) {
    const wan_scenario *wan = w->scenario->wan;
    const bool is_empty = held == LEDGER_NO_VERSION;
    const double dense_bytes = (double)store_model_version(w, 0).dense_bytes;
    const int64_t decode_ms = wan ? wan->sync.decode_ms : 0;
    *own = weights_of(held).digest;
    return (route_request){.digest = is_empty ? NULL : own,
                           .number = is_empty ? SPW_NO_VERSION : (int64_t)held,
                           .goal = (int64_t)w->hub.head,
                           .bandwidth = wan ? h->transfer.bandwidth : h->spec->bandwidth,
                           .decode_rate =
                               decode_ms ? (uint64_t)(1000 * dense_bytes / (double)decode_ms) : 0,
                           .round_trip_us = (uint32_t)(2000 * h->spec->latency_ms)};
}

file_key store_model_next_file(const world *w, const host *h, uint64_t held) {
    const wan_scenario *wan = w->scenario->wan;
    spw_digest own;
    const route_request request = store_model_request(w, h, held, &own);
    const spw_version head = store_model_version(w, request.goal),
                      coming = store_model_version(w, request.goal + 1);
    /* A baseline that sends whole models has no chain of deltas, so it fetches the newest. */
    if (wan && wan->sync.whole && request.number < head.number)
        return request.digest ? key_of_step(&head) : key_of_anchor(&head);
    file_key next;
    /* A host that has the newest version is offered the upload that is under way. */
    return route_find(&w->hub.catalog, &request, &next) == ROUTE_FETCH ? next
                                                                       : key_of_step(&coming);
}

uint64_t store_model_bytes(const world *w, const file_key *key) {
    return key_is_anchor(key) ? w->scenario->anchor_bytes : w->scenario->delta_bytes;
}
