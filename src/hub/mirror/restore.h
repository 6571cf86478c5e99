/* Fills an empty store from a bucket. The bucket's chain may be longer than the disk's limit
 * allows, so it is replayed in RAM. The store gets the base, a new anchor, and the last few deltas,
 * which followers that are behind will ask for. Each call can block. */
#pragma once

#include "base/log.h"
#include "bucket/rebuild.h"
#include "store/store.h"

typedef struct {
    const logger *log;
    blobs store;
    blob_path incoming;
    replica replica;
    rebuilder rebuilder;
    progress work;
    int64_t began_at, logged_at;
    bool has_base;
    int64_t newest;       /* in the store */
    uint64_t delta_bytes; /* since its anchor */
} restore;

/* Call restore_close() even if this fails. */
spw_status restore_open(restore *r, const s3_session *s, const char *versions, uint32_t threads,
                        const logger *log, spw_error *err);
/* Brings the store to the bucket's newest version. A second call adds what has come since. */
spw_status restore_update(restore *r, const bucket_contents *c, spw_error *err);
void restore_close(restore *r);
