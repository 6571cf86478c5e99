/* Models transfers as fluid flows. Flows share links fairly, and none overtakes its source: the
 * trainer as it extracts, or a relay as it receives. Rates are constant until the next change. */
#include "sim/world.h"

#include "protocol/limits.h"

#include <stdlib.h>

#define ROUNDING 1e-11

static bool is_flowing(const host *h) {
    return h->transfer.state == TRANSFER_FLOWING;
}

static bool has_reached(const transfer *t, double bytes) {
    return t->done >= bytes - ROUNDING * t->size;
}

/* When every version is a whole model, its anchor and its delta are the same file. */
static bool is_same_file(const world *w, const file_key *a, const file_key *b) {
    return w->scenario->wan->sync.whole ? memcmp(&a->to, &b->to, sizeof a->to) == 0
                                        : key_equal(a, b);
}

static bool relay_has_file(const world *w, const transfer *t) {
    for (size_t i = 0; i < RELAY_KEPT_FILES; i++)
        if (is_same_file(w, &t->relay->transfer.recent[i], &t->file))
            return true;
    return t->kind == PARCEL_SNAPSHOT || joins_relay_has_step(w, t->relay, &t->file);
}

static supply supply_of(const world *w, const transfer *t) {
    const wan_model *m = &w->wan;
    if (t->via_bucket)
        return bucket_model_supply(w, t);
    if (w->now < t->made_until) {
        const double rate = t->size / (double)(t->made_until - t->made_from);
        return (supply){rate * (double)(w->now - t->made_from), rate, WAN_DECODING};
    }
    if (t->kind > PARCEL_ANCHOR)
        return (supply){t->size, 0, t->limit};
    if (t->relay) {
        const transfer *from = &t->relay->transfer;
        if (from->state > TRANSFER_WAITING && from->kind <= PARCEL_ANCHOR &&
            is_same_file(w, &from->file, &t->file))
            return (supply){from->done, from->rate, from->limit};
        if (!t->relay_has_it)
            return (supply){0, 0, from->limit};
    } else if (t->version == m->newest && w->now < m->extracted_at) {
        double rate = t->size / (double)w->scenario->wan->sync.extract_ms;
        return (supply){t->size - rate * (double)(m->extracted_at - w->now), rate, WAN_EXTRACTION};
    }
    return (supply){t->size, 0, t->limit};
}

void flows_advance(world *w) {
    double elapsed = (double)(w->now - w->wan.advanced_at);
    w->wan.advanced_at = w->now;
    bucket_model_advance(w, elapsed);
    /* Flows from the hub advance first, since they supply the relayed ones. */
    for (int relayed = 0; elapsed > 0 && relayed <= 1; relayed++) {
        for (host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
            transfer *t = &h->transfer;
            if (!is_flowing(h) || (t->relay != NULL) != relayed)
                continue;
            double gained = fmax(0, fmin(t->rate * elapsed, supply_of(w, t).bytes - t->done));
            t->done += gained;
            meter_waited(w, t->limit, elapsed);
            meter_fetched(w, h, relayed ? 0 : gained);
            meter_joined(w, relayed || (t->has_joined && t->kind == PARCEL_DELTA) ? 0 : gained);
        }
    }
}

static int by_age(const void *a, const void *b) {
    const recipient *first = *(recipient *const *)a, *second = *(recipient *const *)b;
    return (first->number > second->number) - (first->number < second->number);
}

void flows_assign_sources(world *w) {
    if (w->wan.sources_are_assigned)
        return;
    size_t count = 0;
    for (host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++)
        if (h->id)
            w->wan.recipients[count++] = &h->recipient;
    qsort(w->wan.recipients, count, sizeof(recipient *), by_age);
    sources_assign(w->wan.recipients, count, DEFAULT_HUB_STREAMS, w->now);
    w->wan.sources_are_assigned = true;
    for (host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        const host *relay =
            h->recipient.relay ? map_get(&w->hosts_by_id, h->recipient.relay) : NULL;
        if (relay != h->transfer.assigned_relay) {
            h->transfer.may_be_bettered =
                w->scenario->wan->sync.joins && h->transfer.kind != PARCEL_DELTA;
            h->transfer.assigned_relay = relay;
            h->transfer.bypassing = h->transfer.relay_has_it = false;
            h->transfer.missing_at = w->now + MISSING_GRACE_MS;
        }
    }
}

/* A snapshot is lost with its relay, and any start gives way to a relay that is ready. */
static bool is_withdrawn(const transfer *t) {
    return t->may_be_bettered && (t->state == TRANSFER_ASKING || t->state == TRANSFER_FLOWING) &&
           (t->kind == PARCEL_SNAPSHOT ||
            (t->assigned_relay && t->assigned_relay->recipient.is_ready));
}

static void choose_sources(world *w) {
    flows_assign_sources(w);
    for (host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        transfer *t = &h->transfer;
        if (t->state == TRANSFER_WAITING || is_withdrawn(t))
            transfer_restart(w, h);
        t->relay = is_flowing(h) && !t->bypassing && !t->via_bucket ? t->assigned_relay : NULL;
        t->relay_has_it |= t->relay && relay_has_file(w, t);
        if (t->relay && !t->relay_has_it && w->now >= t->missing_at) {
            t->bypassing = true;
            t->relay = NULL;
        }
    }
}

static void hold_to(transfer *t, double rate, wan_limit limit) {
    if (rate < t->rate) {
        t->rate = rate;
        t->limit = limit;
    }
}

/* Holds the flows of some hosts to their fair shares of a link. */
static void share(world *w, host *first, const host *end, bool relayed, double bandwidth,
                  wan_limit limit) {
    size_t count = 0;
    for (const host *h = first; h < end; h++)
        if (is_flowing(h) && (h->transfer.relay != NULL) == relayed)
            w->wan.demands[count++] = h->transfer.rate;
    double level = link_fair_level(w->wan.demands, count, link_goodput(bandwidth) / 1000);
    for (host *h = first; h < end; h++)
        if (is_flowing(h) && (h->transfer.relay != NULL) == relayed)
            hold_to(&h->transfer, level, limit);
}

static bool is_from_hub(const host *h) {
    return is_flowing(h) && !h->transfer.relay && !h->transfer.via_bucket;
}

/* The uploads to the bucket count as one flow. */
static void share_uplink(world *w) {
    host *end = w->hosts + w->scenario->host_count;
    const double uploads = bucket_model_demand(w);
    size_t count = 0;
    w->wan.demands[count++] = uploads;
    for (const host *h = w->hosts; h < end; h++)
        if (is_from_hub(h))
            w->wan.demands[count++] = h->transfer.rate;
    const double level =
        link_fair_level(w->wan.demands, count, link_goodput(w->scenario->wan->uplink) / 1000);
    for (host *h = w->hosts; h < end; h++)
        if (is_from_hub(h))
            hold_to(&h->transfer, level, WAN_UPLINK);
    if (w->wan.bucket.count)
        bucket_model_set_rates(w, fmin(uploads, level));
    for (host *h = w->hosts; h < end; h++) {
        transfer *t = &h->transfer;
        if (!is_flowing(h) || !t->via_bucket)
            continue;
        const supply source = supply_of(w, t);
        if (has_reached(t, source.bytes))
            hold_to(t, source.rate, source.limit);
    }
}

static bool is_live(const world *w, const host *h) {
    return is_from_hub(h) &&
           transfer_is_live(&h->transfer.file, (int64_t)w->hub.head, h->transfer.has_joined);
}

static void note_live_flows(world *w) {
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++)
        if (is_live(w, h))
            yielding_on_live_sent(&w->wan.yielding, w->now);
}

/* Whether the flow pauses for the live delta. A cold relay's trickle is too small to model. */
static bool yields(const world *w, const host *h) {
    return is_from_hub(h) && !is_live(w, h) && w->now < yielding_ends_at(&w->wan.yielding);
}

/* Sets the rates of the flows from the hub, or of those from relays, region by region. */
static void set_rates(world *w, bool relayed) {
    host *end = w->hosts + w->scenario->host_count;
    for (host *first = w->hosts, *h = first; first < end; first = h) {
        const wan_region *region = region_of(w, first);
        const double stream_limit = link_stream_limit(region) / 1000;
        for (; h < end && (region->is_lone ? h == first : h->place->region == first->place->region);
             h++) {
            transfer *t = &h->transfer;
            if (!is_flowing(h) || (t->relay != NULL) != relayed)
                continue;
            if (t->via_bucket) {
                t->rate = bucket_model_read_rate(w, h);
                t->limit = WAN_BUCKET;
                continue;
            }
            const bool waits = yields(w, h);
            t->rate = waits ? 0 : relayed ? WAN_UNLIMITED : h->recipient.hub_streams * stream_limit;
            t->limit = waits ? WAN_LINK : WAN_STREAMS;
            supply source = supply_of(w, t);
            if (has_reached(t, source.bytes))
                hold_to(t, source.rate, source.limit);
        }
        share(w, first, h, relayed, relayed ? region->lan_bandwidth : region->bandwidth,
              relayed ? WAN_RELAY : WAN_LINK);
    }
}

/* The time until a flow ends, catches up with its source, stops yielding or leaves its relay. */
static int64_t next_change_ms(const world *w) {
    double soonest = bucket_model_next_change_ms(w);
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        const transfer *t = &h->transfer;
        if (is_flowing(h) && yields(w, h))
            soonest = fmin(soonest, (double)(yielding_ends_at(&w->wan.yielding) - w->now));
        if (is_flowing(h) && w->now < t->made_until)
            soonest = fmin(soonest, (double)(t->made_until - w->now));
        if (t->relay && !t->relay_has_it)
            soonest = fmin(soonest, (double)(t->missing_at - w->now));
        if (!is_flowing(h) || t->rate <= 0)
            continue;
        supply source = supply_of(w, t);
        soonest = fmin(soonest, (t->size * (1 - ROUNDING / 2) - t->done) / t->rate);
        if (t->rate > source.rate)
            soonest = fmin(soonest, (source.bytes - t->done) / (t->rate - source.rate));
    }
    return soonest < (double)w->scenario->stall_ms ? (int64_t)fmax(1, ceil(soonest)) : SIM_FOREVER;
}

static void rebalance(world *w, void *owner) {
    (void)owner;
    flows_advance(w);
    note_live_flows(w);
    if (bucket_model_settle(w) && w->wan.trainer_waits)
        transfer_publish(w);
    host *end = w->hosts + w->scenario->host_count;
    for (host *h = w->hosts; h < end; h++)
        if (is_flowing(h) && has_reached(&h->transfer, h->transfer.size))
            transfer_arrived(w, h);
    choose_sources(w);
    note_live_flows(w);
    set_rates(w, false);
    share_uplink(w);
    set_rates(w, true);
    wake_after(w, &w->wan.rebalance, next_change_ms(w));
}

void flows_change(world *w) {
    flows_advance(w);
    w->wan.rebalance.callback = rebalance;
    wake_after(w, &w->wan.rebalance, 0);
}

static double join_queue(const world *w, double *free_at, double bytes, double rate) {
    return *free_at = fmax(*free_at, (double)w->now) + 1000 * bytes / rate;
}

int64_t flows_upstream_ms(world *w, host *h, uint64_t tokens) {
    const wan_scenario *s = w->scenario->wan;
    const wan_region *region = region_of(w, h);
    double bytes = (double)tokens * s->result_bytes_per_token;
    if (bytes > 0) {
        double stream = join_queue(w, &h->sending_until, bytes, link_stream_limit(region));
        double link = join_queue(
            w, region->is_lone ? &h->link_free_at : &w->wan.link_free_at[h->place->region], bytes,
            link_goodput(region->bandwidth));
        double uplink = join_queue(w, &w->wan.uplink_free_at, bytes, link_goodput(s->uplink));
        h->sending_until = fmax(stream, fmax(link, uplink));
        meter_crossed(w, h, bytes);
    }
    return llround(fmax(0, h->sending_until - (double)w->now));
}
