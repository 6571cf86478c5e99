#include "delivery/sources.h"

#include "protocol/limits.h"

#include <assert.h>

#define AVOID_MS 300000

void sources_avoid(recipient *r, uint64_t relay, int64_t now) {
    memmove(r->avoided + 1, r->avoided, (AVOIDED_RELAYS - 1) * sizeof *r->avoided);
    r->avoided[0].relay = relay;
    r->avoided[0].until = now + AVOID_MS;
}

static bool avoids(const recipient *r, uint64_t relay, int64_t now) {
    for (size_t i = 0; i < AVOIDED_RELAYS; i++)
        if (r->avoided[i].relay == relay && r->avoided[i].until > now)
            return true;
    return false;
}

bool sources_has_failed(const recipient *r, uint64_t relay) {
    return avoids(r, relay, INT64_MIN);
}

/* Returns the list's pointer to the region's first relay, or its final NULL pointer. */
static recipient **find_region(recipient **regions, const char *name) {
    while (*regions && strcmp((*regions)->region, name) != 0)
        regions = &(*regions)->next_region;
    return regions;
}

/* A relay that a ready one has joined from is about to be ready too, so it keeps its place. */
static void find_leaders(recipient *const *all, size_t count) {
    for (size_t i = 0; i < count; i++) {
        assert(i == 0 || all[i - 1]->number < all[i]->number);
        all[i]->leads = all[i]->is_ready;
        for (size_t k = 0; all[i]->offers_relay && !all[i]->leads && k < count; k++)
            all[i]->leads = all[k]->is_ready && all[k]->joined_from == all[i]->number;
    }
}

/* Returns a list of each region's first relay, from which its others are chained. */
static recipient *list_relays(recipient *const *oldest_first, size_t count) {
    recipient *regions = NULL;
    find_leaders(oldest_first, count);
    for (int leaders = 0; leaders <= 1; leaders++) {
        for (size_t i = count; i-- > 0;) {
            recipient *r = oldest_first[i];
            if (!r->offers_relay || !r->region[0] || r->leads != leaders)
                continue;
            recipient **first = find_region(&regions, r->region);
            r->next_relay = *first;
            r->next_region = *first ? (*first)->next_region : NULL;
            *first = r;
        }
    }
    return regions;
}

static uint64_t choose_relay(const recipient *r, const recipient *relay, int64_t now) {
    /* Trying more relays than it can remember would make a follower cycle through them. */
    for (size_t tried = 0; relay && relay != r && tried < AVOIDED_RELAYS; tried++) {
        if (!avoids(r, relay->number, now))
            return relay->number;
        relay = relay->next_relay;
    }
    return 0;
}

void sources_assign(recipient *const *oldest_first, size_t count, uint32_t hub_streams,
                    int64_t now) {
    recipient *regions = list_relays(oldest_first, count);
    size_t direct = 0;
    for (size_t i = 0; i < count; i++) {
        recipient *r = oldest_first[i];
        r->relay = r->publisher_parts ? 0 : choose_relay(r, *find_region(&regions, r->region), now);
        direct += !r->publisher_parts && !r->relay;
    }
    for (size_t i = 0; i < count; i++) {
        recipient *r = oldest_first[i];
        const uint64_t share = r->publisher_parts ? MAX_STREAMS / r->publisher_parts
                                                  : hub_streams / max_u64(direct, 1);
        r->hub_streams = (uint32_t)max_u64(min_u64(r->wanted_streams, share), 1);
    }
}
