/* Drives the ledger: gives it the time and the versions, and turns its actions into rows. */
#include "hub/jobs.h"

#include <stdlib.h>

#define LONGEST_COUNTED_TURN_MS 500

_Static_assert(MAX_OPEN_BATCHES == LEDGER_MAX_BATCHES && MAX_OPEN_JOBS == LEDGER_MAX_JOBS &&
                   MAX_OPEN_JOB_BYTES == LEDGER_MAX_PAYLOAD_BYTES,
               "a trainer that keeps to the protocol's limits is never refused");
_Static_assert(MAX_NAME <= STORED_ACTOR_NAME && MAX_RESULT_VERSIONS == STORED_VERSIONS,
               "every result can be stored, and sent on");

/* While the hub stands still, paused or waiting for its disk, renewals lie unread. Leaving that
 * time out keeps it from costing every running job an attempt. */
static int64_t ledger_time(hub *h) {
    job_service *j = &h->jobs;
    j->time += (int64_t)min_u64((uint64_t)(h->loop.now - j->time_read_at), LONGEST_COUNTED_TURN_MS);
    j->time_read_at = h->loop.now;
    return j->time;
}

void jobs_out_of_memory(hub *h) {
    spw_error err;
    error_set(&err, SPW_NO_MEMORY, "out of memory");
    hub_fail(h, &err);
}

static void carry_out(hub *h, const ledger_action *action, const ledger_event *event,
                      const baggage *bytes) {
    ledger_db *db = h->jobs.db;
    const ledger_job_row *job = &action->job;
    switch (action->kind) {
    case LEDGER_SAVE_RUN:
        ledger_db_save_run(db, &action->run);
        break;
    case LEDGER_ADD_BATCH:
        ledger_db_add_batch(db, &action->batch);
        break;
    case LEDGER_DELETE_BATCH:
        ledger_db_delete_batch(db, action->batch.number);
        break;
    case LEDGER_ADD_JOB:
        ledger_db_save_job(db, job);
        if (bytes->jobs)
            ledger_db_put(db, job->batch, job->index, JOB_PAYLOAD,
                          bytes->jobs[job->index - event->first_index].payload);
        break;
    case LEDGER_SAVE_JOB:
        ledger_db_save_job(db, job);
        if (job->state == LEDGER_JOB_DONE)
            ledger_db_put(db, job->batch, job->index, JOB_RESULT, bytes->result);
        if (job_is_finished(job))
            trainer_queue_outcome(h, (job_key){job->batch, job->index});
        break;
    case LEDGER_GRANT:
        actors_queue_grant(h, action);
        break;
    case LEDGER_REVOKE:
        actors_revoke(h, job);
        break;
    case LEDGER_FINISHED: /* the trainer counts outcomes itself */
        break;
    }
}

spw_status jobs_step_with(hub *h, ledger_event event, baggage bytes, ledger_verdict *verdict,
                          spw_error *err) {
    ledger_outcome outcome;
    spw_status status = ledger_step(h->jobs.ledger, &event, ledger_time(h), &outcome, err);
    if (status == SPW_NO_MEMORY)
        jobs_out_of_memory(h);
    for (size_t i = 0; i < outcome.count; i++)
        carry_out(h, &outcome.actions[i], &event, &bytes);
    if (verdict)
        *verdict = outcome.verdict;
    return status;
}

void jobs_step(hub *h, ledger_event event) {
    jobs_step_with(h, event, (baggage){0}, NULL, NULL);
}

spw_status jobs_on_message(peer *p, const message *m, spw_error *err) {
    /* A takeover earlier in this turn must count before any result that follows it. */
    trainer_discard_if_replaced(p->hub);
    return p == p->hub->publisher ? trainer_on_message(p, m, err) : actors_on_message(p, m, err);
}

void jobs_on_gone(peer *p) {
    if (!peer_publishes(p))
        actors_on_gone(p);
    else if (p->hello.part == 0) /* no other part has to do with jobs, or will ask for them again */
        trainer_on_gone(p->hub);
}

void jobs_tell_versions(hub *h) {
    for (const catalog_entry *entry;
         (entry = catalog_find(&h->catalog, h->jobs.told_version + 1));) {
        const spw_version *v = &entry->version;
        h->jobs.told_version = v->number;
        jobs_step(h, (ledger_event){.kind = LEDGER_VERSION,
                                    .weights = {(uint64_t)v->number, v->digest},
                                    .bytes = v->delta_bytes});
    }
}

void jobs_settle(hub *h) {
    trainer_discard_if_replaced(h);
    if (ledger_time(h) >= ledger_deadline(h->jobs.ledger))
        jobs_step(h, (ledger_event){.kind = LEDGER_TICK});
    actors_settle(h);
    trainer_settle(h);
    spw_error err;
    if (ledger_db_commit(h->jobs.db, &err) != SPW_OK) {
        error_prefix(&err, "cannot keep the ledger");
        hub_fail(h, &err);
    }
}

spw_status jobs_open(hub *h, spw_error *err) {
    job_service *j = &h->jobs;
    char path[PATH_MAX];
    TRY(path_join(path, h->folder, LEDGER_FILE, err));
    TRY(ledger_open(&j->ledger, err));
    j->time = j->time_read_at = h->loop.now;
    TRY(ledger_db_open(path, j->ledger, j->time, &j->db, err));
    j->told_version = h->catalog.count ? h->catalog.entries[0].version.number - 1 : SPW_NO_VERSION;
    jobs_tell_versions(h);
    return ledger_db_commit(j->db, err);
}

void jobs_close(hub *h) {
    ledger_db_close(h->jobs.db);
    ledger_close(h->jobs.ledger);
    free(h->jobs.outbox);
    free(h->jobs.unsent);
}
