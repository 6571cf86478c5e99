/* The hub: it stores a run's versions, serves them, and hands out its jobs. */
#pragma once

#include "base/log.h"
#include "net/https.h"

typedef struct hub hub;

typedef struct {
    const char *folder, *listen;
    const char *advertise, *http; /* may be NULL; zero in the rest means the default */
    uint64_t max_disk;
    uint64_t max_job_bytes; /* of the jobs and results that are not yet released */
    uint32_t max_streams, threads;
    logger log;
    const char *bucket;      /* s3://BUCKET/PREFIX, or NULL */
    int64_t bucket_grace_ms; /* how long the bucket keeps a file that the run no longer needs */
    cancel_flag cancel;      /* of the start, which may download the run */
} hub_options;

/* Returns once it is serving, on threads of its own, and has written its URLs. */
spw_status hub_open(const hub_options *options, hub **out, spw_error *err);

/* SPW_OK if it is still serving after that long; otherwise why it has stopped. */
spw_status hub_wait(hub *h, uint32_t timeout_ms, spw_error *err);

void hub_close(hub *h);

/* Copies a run's folder, live or not, as of one moment, and checks the copy. A hub can be started
 * on it. Damage that the copy can do without is logged, and other damage fails it. */
spw_status hub_backup(const char *folder, const char *out, const logger *log, progress *work,
                      int64_t *newest, spw_error *err);
