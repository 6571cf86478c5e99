#include "hub/access/capacity.h"

#include <inttypes.h>

#define LOG_EVERY_MS 60000
#define REMEDY "raise the hub's `ulimit -Hn`"

spw_status capacity_open(hub_capacity *c, spw_error *err) {
    const descriptor_plan plan = c->roster->descriptors = descriptors_plan(open_file_limit());
    const uint64_t most = descriptors_most_followers(&plan, 1);
    if (most == 0)
        return FAIL(err, SPW_INVALID,
                    "a limit of %" PRIu64 " open files leaves no room for a follower: " REMEDY,
                    plan.limit);
    if (most < MAX_PEERS - 1)
        log_line(c->log, "a limit of %" PRIu64 " open files leaves room for %" PRIu64 " followers",
                 plan.limit, most);
    return SPW_OK;
}

spw_status capacity_check(hub_capacity *c, const msg_hello *hello, spw_error *err) {
    const roster *r = c->roster;
    const size_t followers = r->count - r->publisher_count;
    const bool publishes = hello->purpose == FOR_PUBLISHER;
    if (publishes ? descriptors_fit_publishers(&r->descriptors, r->publisher_count + 1, followers)
                  : followers < descriptors_most_followers(&r->descriptors, r->publisher_count))
        return SPW_OK;
    error_set(err, SPW_UNREACHABLE,
              "the hub's limit of %" PRIu64
              " open files leaves no room for more than %zu %s: " REMEDY,
              r->descriptors.limit, publishes ? r->publisher_count : followers,
              publishes ? "ranks of a trainer" : "followers");
    const int64_t now = c->listener->loop->now;
    if (now >= c->quiet_until) {
        log_line(c->log, "turning %s away: %s", hello->name, err->message);
        c->quiet_until = now + LOG_EVERY_MS;
    }
    return SPW_UNREACHABLE;
}

/* Strangers may use whatever the clients do not, since most are about to become their streams. */
void capacity_tick(hub_capacity *c) {
    const roster *r = c->roster;
    uint64_t used = 0;
    for (size_t i = 0; i < r->count; i++)
        used += DESCRIPTORS_PER_CLIENT - 1 + r->peers[i]->streams.count;
    const descriptor_plan *plan = &r->descriptors;
    listener_limit_strangers(c->listener, plan->for_strangers + plan->for_clients -
                                              min_u64(used, plan->for_clients));
}
