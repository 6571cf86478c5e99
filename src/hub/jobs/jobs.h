/* Serves a run's jobs, between its trainer, its actors and the ledger. All calls but the first two
 * need the loop's lock. */
#pragma once

#include "hub/jobs/driver.h"
#include "hub/serve/serve.h"

typedef struct {
    curve_point points[MAX_CURVE_POINTS], latest;
    size_t count;
} reported_curve;

typedef struct {
    const serving *serving;
    const catalog *catalog;
    uint64_t max_stored_bytes;
    ledger_driver driver;

    int64_t told_version;     /* the newest version that the ledger knows */
    size_t told_actors;       /* the count in the last FLEET message */
    uint64_t told_connection; /* the number of the peer that it went to */
    uint64_t awaited;         /* the batch that the trainer last waited for, plus one */
    int64_t transfers_noted_at;
    bool scoring;                       /* once that batch is finished, it waits for rewards */
    reported_curve curves[CURVE_KINDS]; /* they outlast the trainer, until another sends its own */
} job_service;

/* Call jobs_close() even if this fails, once the loop has stopped. */
spw_status jobs_open(job_service *j, const serving *s, const logger *log, const char *folder,
                     uint64_t max_stored_bytes, spw_error *err);
void jobs_close(job_service *j);
/* As driver_forget_all(), for when the ledger's file has been set aside. */
spw_status jobs_forget_all(job_service *j, spw_error *err);

/* Handles any message about jobs, and a REPORT after `serving` has recorded it. */
spw_status jobs_on_message(job_service *j, const peer *p, const message *m, spw_error *err);
void jobs_on_leave(job_service *j, const peer *p);
void jobs_tick(job_service *j);

static inline const ledger *jobs_ledger(const job_service *j) {
    return j->driver.ledger;
}

static inline const fault_log *jobs_faults(const job_service *j) {
    return &j->driver.faults;
}

static inline const reported_curve *jobs_curve(const job_service *j, spw_curve kind) {
    return &j->curves[kind];
}

static inline bool jobs_trainer_is_scoring(const job_service *j) {
    return j->scoring;
}

/* All zeros for a follower that takes no jobs. */
ledger_actor_view jobs_actor(const job_service *j, const peer *p);
/* False unless the trainer is waiting for a batch that is not finished. */
bool jobs_awaited_batch(const job_service *j, ledger_batch_view *out);
