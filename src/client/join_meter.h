/* Counts where a follower's bytes come from, and tells its log how a join is going. All calls need
 * the loop's lock. */
#pragma once

#include "client/base_model.h"

typedef struct {
    uint64_t hub, relay, base, bucket;
} source_bytes;

typedef struct {
    /* The owner sets these. */
    const logger *log;
    const download *download;
    const base_model *base;

    source_bytes received;
    bool has_joined, is_joining;
    uint64_t last_anchor; /* its id, until a step follows it */
    bool told_of_slow_link;

    /* The join under way. */
    int64_t began_at, sampled_at, logged_at;
    source_bytes before;
    bool told_of_files;
    uint64_t finished_bytes; /* of its earlier files */
    uint64_t bytes, total, rate, sampled_bytes;
} join_meter;

/* Call these two for each transfer that has a parcel. `failure` is NULL if it was applied. */
void join_meter_begin(join_meter *m);
void join_meter_end(join_meter *m, const spw_error *failure, bool is_staged);

void join_meter_tick(join_meter *m);
void join_meter_report(const join_meter *m, fetch_report *out);
