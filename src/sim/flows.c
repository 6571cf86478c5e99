/* Bytes on their way, as fluid. Flows share links fairly, and none gets ahead of its source: the
 * trainer as it extracts, or a relay as it receives. Rates hold until the next change. */
#include "sim/world.h"

#include <stdlib.h>

#define HUB_STREAMS 256 /* for all followers together, by default */
#define ROUNDING 1e-11

/* How much of a version a source has, and how fast that grows. */
typedef struct {
    double bytes, rate;
    wan_limit limit;
} supply;

static bool is_flowing(const host *h) {
    return h->transfer.state == TRANSFER_FLOWING;
}

static bool has_reached(const transfer *t, double bytes) {
    return t->done >= bytes - ROUNDING * t->size;
}

static supply supply_of(const world *w, const transfer *t) {
    const wan_model *m = &w->wan;
    if (t->relay) {
        const transfer *from = &t->relay->transfer;
        bool is_same = from->state != TRANSFER_IDLE && from->version == t->version;
        if (is_same)
            return (supply){from->done, from->rate, from->limit};
        if (from->held == LEDGER_NO_VERSION || from->held < t->version)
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
    /* Relays first, since the others draw on them. */
    for (int relayed = 0; elapsed > 0 && relayed <= 1; relayed++) {
        for (host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
            transfer *t = &h->transfer;
            if (!is_flowing(h) || (t->relay != NULL) != relayed)
                continue;
            double gained = fmax(0, fmin(t->rate * elapsed, supply_of(w, t).bytes - t->done));
            t->done += gained;
            meter_waited(w, t->limit, elapsed);
            meter_crossed(w, h, relayed ? 0 : gained);
        }
    }
}

/* A relay keeps recent deltas, but an anchor only if it is fetching the same one. */
static bool can_serve(const world *w, const host *relay, const transfer *t) {
    const transfer *own = &relay->transfer;
    bool is_same = own->state != TRANSFER_IDLE && own->version == t->version;
    if (is_same && own->is_anchor == t->is_anchor)
        return true;
    if (own->held == LEDGER_NO_VERSION || (own->state != TRANSFER_IDLE && own->is_anchor))
        return false;
    return !t->is_anchor || w->scenario->wan->sync.whole;
}

/* Sends each flow to the hub or its region's oldest actor. Returns the hub's streams for each. */
static uint32_t route(world *w) {
    const wan_scenario *s = w->scenario->wan;
    const host *oldest[WAN_MAX_REGIONS] = {0};
    size_t direct = 0;
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        const host **known = &oldest[h->place->region];
        direct += h->id && !(s->sync.relays && *known);
        if (h->id && (!*known || h->id < (*known)->id))
            *known = h;
    }
    for (host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        const host *relay = oldest[h->place->region];
        bool relayed = is_flowing(h) && s->sync.relays && relay != h;
        h->transfer.relay = relayed && can_serve(w, relay, &h->transfer) ? relay : NULL;
    }
    return (uint32_t)max_u64(1, min_u64(s->sync.streams, HUB_STREAMS / max_u64(1, direct)));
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

static bool is_live(const world *w, const host *h) {
    const transfer *t = &h->transfer;
    return is_flowing(h) && !t->relay && !t->is_anchor && t->version >= w->hub.head;
}

static bool cold_joins_yield(const world *w) {
    for (size_t i = 0; w->now < w->wan.cold_yields_until && i < w->scenario->host_count; i++)
        if (is_live(w, &w->hosts[i]))
            return true;
    return false;
}

/* Sets the rates of the flows from the hub, or of those from relays, region by region. */
static void set_rates(world *w, bool relayed, uint32_t streams) {
    host *end = w->hosts + w->scenario->host_count;
    bool yields = !relayed && cold_joins_yield(w);
    for (host *first = w->hosts, *h = first; first < end; first = h) {
        const wan_region *region = region_of(w, first);
        double most = relayed ? WAN_UNLIMITED : streams * link_stream_limit(region) / 1000;
        for (; h < end && h->place->region == first->place->region; h++) {
            transfer *t = &h->transfer;
            if (!is_flowing(h) || (t->relay != NULL) != relayed)
                continue;
            bool waits = yields && !is_live(w, h);
            t->rate = waits ? 0 : most;
            t->limit = waits ? WAN_LINK : WAN_STREAMS;
            supply source = supply_of(w, t);
            if (has_reached(t, source.bytes))
                hold_to(t, source.rate, source.limit);
        }
        share(w, first, h, relayed, relayed ? region->lan_bandwidth : region->bandwidth,
              relayed ? WAN_RELAY : WAN_LINK);
    }
}

/* Until a flow ends, catches up with its source, or stops yielding. */
static int64_t next_change_ms(const world *w) {
    double soonest = cold_joins_yield(w) ? (double)(w->wan.cold_yields_until - w->now) : INFINITY;
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        const transfer *t = &h->transfer;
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
    host *end = w->hosts + w->scenario->host_count;
    for (host *h = w->hosts; h < end; h++)
        if (is_flowing(h) && has_reached(&h->transfer, h->transfer.size))
            transfer_arrived(w, h);
    uint32_t streams = route(w);
    set_rates(w, false, streams);
    share(w, w->hosts, end, false, w->scenario->wan->uplink, WAN_UPLINK);
    set_rates(w, true, streams);
    wake_after(w, &w->wan.rebalance, next_change_ms(w));
}

void flows_change(world *w) {
    flows_advance(w);
    w->wan.rebalance.ring = rebalance;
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
        double link = join_queue(w, &w->wan.link_free_at[h->place->region], bytes,
                                 link_goodput(region->bandwidth));
        double uplink = join_queue(w, &w->wan.uplink_free_at, bytes, link_goodput(s->uplink));
        h->sending_until = fmax(stream, fmax(link, uplink));
        meter_crossed(w, h, bytes);
    }
    return llround(fmax(0, h->sending_until - (double)w->now));
}
