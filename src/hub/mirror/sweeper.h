/* Compares the bucket's objects with its index. It deletes the parts that no file has, which are of
 * retired files and of abandoned uploads, and forgets the files that have lost a part. Calls need
 * the loop's lock, except the last. */
#pragma once

#include "hub/mirror/recorder.h"
#include "hub/mirror/uploads.h"

typedef struct {
    /* The owner sets these. */
    mirror_state *state;
    const recorder *recorder;
    const upload_list *uploads;
    int64_t grace_ms; /* how long a retired file stays, for those who may be reading it */

    int64_t ended_at;
    uint64_t awaited_round; /* of the recorder, between listing and deleting; otherwise zero */

    /* The worker's while it is busy. */
    https_worker worker;
    bucket_settings settings;
    int64_t began; /* in Unix time */
    bucket_contents lost;
    pin_list pins;
    struct part_name *parts;
    size_t count, capacity;
    spw_error failure;
} sweeper;

void sweeper_tick(sweeper *w);
/* Call it once the loop has stopped. */
void sweeper_close(sweeper *w);
