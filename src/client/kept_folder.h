/* A folder from which a follower can start again: an anchor that it writes from RAM now and then,
 * and the deltas since. It is a cache, so nothing is synced, and whatever is damaged is fetched
 * again.
 *
 * Each call can block. After opening, only the catch-up thread makes them. */
#pragma once

#include "base/output.h"
#include "codec/gradual.h"

/* All zeros is a follower that keeps nothing. */
typedef struct {
    file lock;
    const logger *log;
    char path[PATH_MAX], download[PATH_MAX];

    spw_version_id last; /* what the files lead to, or will once the anchor is written */
    uint64_t anchor_bytes, steps, step_bytes; /* of the newest anchor, and since it */
    int64_t resting_until;                    /* a version; set after a failure */

    gradual_writer *writer;
    int64_t writing; /* the version of that anchor */
    pending_output output;
    file anchor;
} kept_folder;

/* Call kept_folder_close() even if this fails. */
spw_status kept_folder_open(kept_folder *k, const char *folder, const logger *log, spw_error *err);
void kept_folder_close(kept_folder *k);

/* Gives the replica the newest weights that are sound, if there are any. */
void kept_folder_load(kept_folder *k, replica *r);
/* Says that the replica now holds `v`. `delta` is the step that led there, or NULL. */
void kept_folder_add(kept_folder *k, const spw_version *v, const file *delta);
/* Begins an anchor of `v`, which the replica holds, if one is due. */
void kept_folder_renew(kept_folder *k, const spw_version *v, replica *r);
/* Writes a slice of that anchor. Call it while there is a `writer`. */
void kept_folder_continue(kept_folder *k);
