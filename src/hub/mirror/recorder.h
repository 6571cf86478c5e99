/* Keeps the bucket's index up to date, and reads it every few seconds to see that this hub still
 * has the run. If it has not, the loop is stopped. Calls need the loop's lock, except the last. */
#pragma once

#include "hub/mirror/state.h"

typedef struct {
    mirror_state *state;
    int64_t stored;          /* the newest version that the bucket's index rebuilds */
    int64_t last_reserved;   /* as the index has it */
    uint64_t started;        /* counts the rounds */
    uint64_t confirmed;      /* the last round that found the run to be this hub's */
    bucket_contents written; /* as of the last write that succeeded */
    int64_t due_at;

    /* The worker's while it is busy. */
    https_worker worker;
    bucket_settings settings;
    bucket_index index;
    bool must_write, was_emptied, is_confirmed, is_replaced;
    spw_error failure;
} recorder;

/* Takes over the index that this hub has just written, and gives the state its contents. */
spw_status recorder_open(recorder *r, mirror_state *s, bucket_index *written, spw_error *err);
void recorder_tick(recorder *r);
/* Call it once the loop has stopped. It gives back the numbers that were not used, if the bucket
 * answers soon, so that a successor skips none. */
void recorder_close(recorder *r);
