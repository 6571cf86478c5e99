/* The calls between the three files that serve jobs. All need the loop's lock. */
#pragma once

#include "hub/state.h"
#include "hub/stored_result.h"

/* The bytes that belong with an event. */
typedef struct {
    const submitted_job *jobs;
    slice result;
} baggage;

/* jobs.c. Steps the ledger and carries out its actions. `verdict` may be NULL. */
spw_status jobs_step_with(hub *h, ledger_event event, baggage bytes, ledger_verdict *verdict,
                          spw_error *err);
/* For events that the ledger may decline without anyone needing to know. */
void jobs_step(hub *h, ledger_event event);
void jobs_out_of_memory(hub *h);

static inline bool job_is_finished(const ledger_job_row *job) {
    return job->state == LEDGER_JOB_DONE || job->state == LEDGER_JOB_DROPPED;
}

/* jobs_trainer.c */
spw_status trainer_on_message(peer *p, const message *m, spw_error *err);
void trainer_on_gone(hub *h);
void trainer_queue_outcome(hub *h, job_key key);
void trainer_discard_if_replaced(hub *h);
void trainer_settle(hub *h);

/* jobs_actors.c */
spw_status actors_on_message(peer *p, const message *m, spw_error *err);
void actors_on_gone(peer *p);
void actors_queue_grant(hub *h, const ledger_action *grant);
void actors_revoke(hub *h, const ledger_job_row *job);
void actors_settle(hub *h);
