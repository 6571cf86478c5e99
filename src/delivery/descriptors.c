#include "delivery/descriptors.h"

#include "protocol/limits.h"

/* The ports, the ledger, the files being written, and a few readers of the status page. */
#define OWN_DESCRIPTORS 32
#define MOST_FOR_STRANGERS 128
#define MOST_FOR_PUBLISHERS (DESCRIPTORS_PER_CLIENT * MAX_PARTS + MAX_STREAMS)

static uint64_t less(uint64_t from, uint64_t taken) {
    return from - min_u64(from, taken);
}

descriptor_plan descriptors_plan(uint64_t limit) {
    const uint64_t strangers = min_u64(limit / 16, MOST_FOR_STRANGERS);
    return (descriptor_plan){limit, strangers, less(limit, OWN_DESCRIPTORS + strangers),
                             min_u64(limit / 8, MOST_FOR_PUBLISHERS)};
}

static uint64_t kept_for_publishers(const descriptor_plan *plan, size_t publishers) {
    return max_u64(plan->for_publishers, DESCRIPTORS_PER_CLIENT * publishers);
}

uint64_t descriptors_most_followers(const descriptor_plan *plan, size_t publishers) {
    return less(plan->for_clients, kept_for_publishers(plan, publishers)) / DESCRIPTORS_PER_CLIENT;
}

bool descriptors_fit_publishers(const descriptor_plan *plan, size_t publishers, size_t followers) {
    return DESCRIPTORS_PER_CLIENT * (publishers + followers) <= plan->for_clients;
}

/* Fits the publishers, or else the followers, into `descriptors`. Those who have a relay need the
 * hub only now and then, so they are the first to make do with one stream. */
static bool fit(recipient *const *all, size_t count, bool publishers, uint64_t descriptors) {
    uint64_t wanted = 0, direct = 0, relayed = 0;
    for (size_t i = 0; i < count; i++) {
        if ((all[i]->publisher_parts > 0) != publishers)
            continue;
        wanted += all[i]->hub_streams;
        direct += !all[i]->relay;
        relayed += all[i]->relay != 0;
    }
    const uint64_t streams = less(descriptors, (DESCRIPTORS_PER_CLIENT - 1) * (direct + relayed));
    if (wanted <= streams)
        return false;
    const uint64_t share = max_u64(less(streams, relayed) / max_u64(direct, 1), 1);
    for (size_t i = 0; i < count; i++)
        if ((all[i]->publisher_parts > 0) == publishers)
            all[i]->hub_streams = all[i]->relay ? 1 : (uint32_t)min_u64(all[i]->hub_streams, share);
    return true;
}

static void fit_relay(const recipient *relay, recipient *const *all, size_t count) {
    uint64_t served = 0;
    for (size_t i = 0; i < count; i++)
        served += all[i]->relay == relay->number;
    const uint64_t share = max_u64(relay->relay_room / max_u64(served, 1), 1);
    for (size_t i = 0; i < count; i++)
        if (all[i]->relay == relay->number && share < all[i]->wanted_streams)
            all[i]->relay_streams = (uint32_t)share;
}

bool descriptors_limit_streams(const descriptor_plan *plan, recipient *const *all, size_t count) {
    size_t publishers = 0;
    for (size_t i = 0; i < count; i++) {
        publishers += all[i]->publisher_parts > 0;
        all[i]->relay_streams = 0;
    }
    for (size_t i = 0; i < count; i++)
        if (all[i]->offers_relay && all[i]->relay_room)
            fit_relay(all[i], all, count);
    const uint64_t kept = kept_for_publishers(plan, publishers);
    fit(all, count, true, kept);
    return fit(all, count, false, less(plan->for_clients, kept));
}
