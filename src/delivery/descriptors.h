/* How a hub shares out the file descriptors that its process may have, so that followers can never
 * take those that the trainer, the status and the hub's own files need. */
#pragma once

#include "delivery/sources.h"

/* A client needs its control connection, a file that is sent or received, and a stream. */
#define DESCRIPTORS_PER_CLIENT 3

typedef struct {
    uint64_t limit;
    uint64_t for_strangers;  /* connections that are not yet clients', such as status queries */
    uint64_t for_clients;    /* in all */
    uint64_t for_publishers; /* the part of that which followers never get */
} descriptor_plan;

descriptor_plan descriptors_plan(uint64_t limit);

/* These count each part of a sharded publisher. */
uint64_t descriptors_most_followers(const descriptor_plan *plan, size_t publishers);
bool descriptors_fit_publishers(const descriptor_plan *plan, size_t publishers, size_t followers);

/* Lowers the streams that sources_assign() gave, to fit the hub's plan and each relay's room.
 * Returns whether the hub's limit has cost a follower any. */
bool descriptors_limit_streams(const descriptor_plan *plan, recipient *const *all, size_t count);
