/* One timed attempt at each thing that is measured. A trial checks its result outside the timing,
 * keeps the best time so far (zero means none), and leaves the followers at the base. */
#pragma once

#include "contender.h"

typedef struct {
    uint64_t bytes;
    double encode_seconds, apply_seconds;
} round_trip;

typedef struct {
    double build_seconds, finish_seconds, write_seconds, scatter_seconds;
} patch_times;

void workspace_open(workspace *work);
void workspace_close(workspace *work);

/* Compares the base with an equal copy, so that memcmp must read both to the end. */
void trial_memcmp(pair *versions, unsigned threads, double *best_seconds);

void trial_round_trip(pair *versions, workspace *work, const contender *who, round_trip *best);

/* Applies to an empty replica, as a new follower does, so the time includes its page faults. */
void trial_anchor(pair *versions, workspace *work, round_trip *best);

/* Builds a staged patch and writes it into weights, then scatters int32 + value into the same. */
void trial_patch(pair *versions, workspace *work, patch_times *best);
