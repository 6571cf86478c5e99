/* How a run with a bucket uses it: who reads from it, what goes up, and when it is given up on. */
#pragma once

#include "bucket/contents.h"

/* ---- Who reads from it ----------------------------------------------------------------------- */

typedef struct {
    size_t fetchers; /* followers that can read the bucket, and have no relay */
    bool is_step, is_stored;
    /* Of the last step, and of the uplink in bytes a second. Zero if unknown. */
    uint64_t step_bytes, rate;
    int64_t step_ms;
} offload_request;

/* False if the hub's own streams would be sooner. */
bool offload_reads_bucket(const offload_request *r);

/* ---- What goes up ---------------------------------------------------------------------------- */

typedef struct {
    parcel_kind kind;
    int64_t number;
} upload_name;

typedef struct {
    const catalog *hub;
    const bucket_contents *bucket;
    const upload_name *under_way;
    size_t count;
    bool hub_can_derive;
    uint64_t cumulative_bytes; /* of the last that the hub made, or zero */
} upload_view;

/* The next file that the bucket should get, apart from a version that is arriving. False if there
 * is none. A cumulative delta has no number yet. */
bool offload_next_upload(const upload_view *v, upload_name *out);

/* The last number to reserve, where the next version gets `next`. */
int64_t offload_last_reserved(const bucket_contents *bucket, int64_t next);

/* ---- Whether it works ------------------------------------------------------------------------ */

/* Requests of one kind that keep failing. All zeros is none. */
typedef struct {
    int64_t since, retry_at;
} failure_streak;

void streak_extend(failure_streak *s, int64_t now);

typedef enum {
    BUCKET_UP,
    BUCKET_SLOW,
    BUCKET_FAILING
} bucket_state;

/* All zeros is a bucket that is up. */
typedef struct {
    failure_streak parts, index;
    uint64_t best_rate; /* that the uplink has shown, in bytes a second */
    int64_t slow_until;
    unsigned late_in_a_row;
} bucket_health;

bucket_state health_state(const bucket_health *h, int64_t now);
void health_note_rate(bucket_health *h, uint64_t bytes, int64_t ms);
/* For a version that has been on its way to the bucket for that long. The bucket
 * counts as slow if the hub could have sent every fetcher a copy by now. */
void health_note_wait(bucket_health *h, uint64_t bytes, size_t fetchers, int64_t waited_ms,
                      int64_t now);

/* How long a follower that the bucket has failed so many times in a row stays with the hub. */
int64_t offload_rest_ms(unsigned failures);
