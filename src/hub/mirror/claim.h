/* How a hub that is starting gets a bucket: it begins a run there, goes on with its own, or takes
 * another hub's over. These calls block, and are for before the loop starts. */
#pragma once

#include "base/log.h"
#include "bucket/index.h"
#include "hub/storage/storage.h"

/* In a run's folder. It says which folder this is, so that the bucket can tell it from any other.
 */
#define CLAIM_FILE "bucket.json"

typedef struct {
    /* The owner sets these. */
    const char *run;
    const logger *log;
    uint32_t threads;
    s3_session session;

    uint64_t folder;
    bool is_new;       /* no bucket knows the folder yet */
    bool is_restoring; /* it holds a part of a run at most */
} bucket_claim;

/* Checks the bucket. If it has a run and the folder has none, this takes the run over and fills the
 * folder. Call it before the folder is read. */
spw_status claim_prepare(bucket_claim *c, spw_error *err);
/* Writes this process into the index, which it leaves in `out`. The caller frees that. */
spw_status claim_confirm(bucket_claim *c, storage *s, bucket_index *out, spw_error *err);
