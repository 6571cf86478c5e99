/* Gets versions back from a bucket, with no hub. Each call can block. */
#pragma once

#include "bucket/index.h"
#include "codec/replica.h"

/* How long a command repeats a request that fails. */
#define COMMAND_PATIENCE_MS 20000

/* Like index_read(), but a bucket with no index is an error. */
spw_status rebuild_read_index(const s3_session *s, bucket_index *out, spw_error *err);
/* Fails, and says what there is, unless the files rebuild that version. */
spw_status rebuild_check(const bucket_contents *c, int64_t number, spw_error *err);

/* Downloads a file in place of `path`, checks it and syncs it. */
spw_status rebuild_download(const s3_session *s, const bucket_file *f, const char *path,
                            spw_error *err);

typedef struct {
    /* The owner sets these. */
    const s3_session *session;
    replica *replica;
    const char *path; /* where each file is while it is applied */
    progress *work;   /* may be NULL */
    /* Called for each file once it is applied. It may be NULL, and may move the file away. */
    spw_status (*on_applied)(void *owner, const bucket_file *f, spw_error *err);
    void *owner;

    catalog_entry held; /* valid while the replica holds weights */
} rebuilder;

/* Brings the replica to a version: by deltas if they lead there, and otherwise from a start. */
spw_status rebuild_version(rebuilder *r, const bucket_contents *c, int64_t number, spw_error *err);
