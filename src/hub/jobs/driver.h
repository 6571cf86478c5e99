/* Drives the ledger: gives it events and the time, and turns its actions into rows and messages. No
 * message about jobs leaves before the rows that came before it are on disk. All calls but the
 * first two need the loop's lock. */
#pragma once

#include "hub/jobs/faults.h"
#include "hub/jobs/transaction.h"

typedef struct {
    uint64_t batch;
    uint32_t index;
} job_key;

typedef struct {
    loop *loop;
    const roster *roster;
    ledger *ledger;
    int64_t time, time_read_at; /* the ledger's clock, and the loop's when it was last read */
    bool is_actor[MAX_PEERS];   /* the peer has said JOIN, and not LEAVE since */

    fault_log faults;

    /* Grants and outcomes can be large, so they wait until their connections have room. */
    struct unsent_grant *grants;
    size_t grant_count, grant_capacity;
    bool has_recalled_grants;
    job_key *outcomes;
    size_t outcome_count, outcome_capacity;

    transaction next; /* collects the writes and replies of the next commit */
    uint64_t stored_bytes;

    /* While `committing` is set, the fields from `task` on belong to the worker. */
    bool committing;
    int64_t committing_since;
    task task;
    ledger_db *db;
    transaction current;
    size_t result_bytes;
    spw_error failure;
} ledger_driver;

/* The bytes that are stored with an event's rows. */
typedef struct {
    const submitted_job *jobs;
    slice result;
} event_bytes;

/* Call driver_close() even if this fails, once the loop has stopped. */
spw_status driver_open(ledger_driver *d, loop *l, const roster *r, const char *path,
                       spw_error *err);
void driver_close(ledger_driver *d);
/* Goes on with an empty ledger, between two commits. No trainer or actor may be connected. */
spw_status driver_forget_all(ledger_driver *d, spw_error *err);

/* Steps the ledger and carries out its actions. `verdict` may be NULL. */
spw_status driver_step_with(ledger_driver *d, ledger_event event, event_bytes bytes,
                            ledger_verdict *verdict, spw_error *err);
/* For events whose failure needs no answer. */
void driver_step(ledger_driver *d, ledger_event event);

void driver_set_actor(ledger_driver *d, const peer *p, bool is_actor);
void driver_reply(ledger_driver *d, const peer *to, const message *m);
void driver_put_failure_text(ledger_driver *d, const ledger_job_row *job, const char *text);
/* Queues an OUTCOME for the trainer. */
void driver_queue_outcome(ledger_driver *d, job_key key);
void driver_forget_outcomes(ledger_driver *d);
/* An upper bound on the bytes that will be stored once all pending writes are committed. */
uint64_t driver_stored_bytes(const ledger_driver *d);

/* Lets the ledger's timers run, and starts a commit if one is due and none is under way. */
void driver_tick(ledger_driver *d);

static inline bool job_is_finished(const ledger_job_row *job) {
    return job->state == LEDGER_JOB_DONE || job->state == LEDGER_JOB_DROPPED;
}
