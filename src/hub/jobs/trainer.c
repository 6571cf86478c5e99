#include "hub/jobs/trainer.h"

#include <stdlib.h>

static void refuse(ledger_driver *d, const peer *trainer, job_key key, const spw_error *why) {
    message m = {MSG_OUTCOME, .outcome = {key.batch, key.index, .dropped = true}};
    memcpy(m.outcome.text, why->message, sizeof why->message);
    driver_reply(d, trainer, &m);
}

static void run_again(ledger_driver *d, const ledger_job_row *job) {
    driver_step(d, (ledger_event){.kind = LEDGER_REFUSE,
                                  .epoch = ledger_run(d->ledger)->epoch,
                                  .batch = job->batch,
                                  .first_index = job->index,
                                  .lease = job->lease});
}

static void submit(ledger_driver *d, const peer *trainer, ledger_event event,
                   const submitted_job *jobs) {
    driver_step(d, (ledger_event){.kind = LEDGER_OPEN,
                                  .trainer = trainer->hello.client,
                                  .options = event.options});
    event.epoch = ledger_run(d->ledger)->epoch;
    spw_error why = {.message = "its batch was released before"};
    driver_step_with(d, event, (event_bytes){.jobs = jobs}, NULL, &why);
    for (uint32_t i = 0; i < event.count; i++) {
        job_key key = {event.batch, event.first_index + i};
        ledger_job_row job;
        if (jobs[i].answered)
            continue;
        if (!ledger_find_job(d->ledger, key.batch, key.index, &job))
            refuse(d, trainer, key, &why);
        else if (ledger_is_placeholder(&job))
            run_again(d, &job);
        else if (job_is_finished(&job))
            driver_queue_outcome(d, key);
    }
}

static ledger_options options_of(const msg_submit *s) {
    ledger_options options = {
        .max_attempts = s->max_attempts, .deadline_ms = s->deadline_ms, .in_flight = s->in_flight};
    memcpy(options.task, s->task, sizeof options.task);
    if (s->lease_ms) {
        options.least_lease_ms = (uint32_t)max_u64(s->lease_ms, SHORTEST_LEASE_MS);
        options.first_lease_ms = (uint32_t)min_u64(
            (uint64_t)LEDGER_FIRST_LEASE_FACTOR * options.least_lease_ms, UINT32_MAX);
    }
    return options;
}

spw_status trainer_submit(ledger_driver *d, const peer *trainer, const msg_submit *s,
                          spw_error *err) {
    uint32_t *sizes = calloc(s->count + 1, sizeof *sizes);
    bool *answered = calloc(s->count + 1, sizeof *answered);
    uint64_t *conversations = calloc(s->count + 1, sizeof *conversations);
    const spw_status status = sizes && answered && conversations ? SPW_OK : FAIL_MEMORY(err);
    for (size_t i = 0; status == SPW_OK && i < s->count; i++) {
        sizes[i] = (uint32_t)s->jobs[i].payload.size;
        answered[i] = s->jobs[i].answered;
        if (s->conversations.size)
            conversations[i] = element_load(s->conversations.data, i, sizeof *conversations);
    }
    const ledger_event event = {.kind = LEDGER_SUBMIT,
                                .options = options_of(s),
                                .batch = s->batch,
                                .min_version = s->min_version,
                                .first_index = s->first_index,
                                .sizes = sizes,
                                .answered = answered,
                                .conversations = s->conversations.size ? conversations : NULL,
                                .count = s->count};
    if (status == SPW_OK)
        submit(d, trainer, event, s->jobs);
    free(sizes);
    free(answered);
    free(conversations);
    return status;
}

void trainer_keep(ledger_driver *d, const msg_keep *kept) {
    ledger_batch_view batch;
    size_t open = 0;
    while (ledger_batch_at(d->ledger, open, &batch))
        open++;
    for (; open && ledger_batch_at(d->ledger, open - 1, &batch); open--) {
        bool keep = false;
        for (size_t i = 0; i < kept->count; i++)
            keep |= kept->batches[i] == batch.row.number;
        if (!keep)
            driver_step(d, (ledger_event){.kind = LEDGER_RELEASE,
                                          .epoch = ledger_run(d->ledger)->epoch,
                                          .batch = batch.row.number});
    }
}

void trainer_forget(ledger_driver *d, const msg_forget *forget) {
    for (size_t i = 0; i < forget->count; i++)
        driver_step(d, (ledger_event){.kind = LEDGER_FORGET,
                                      .epoch = ledger_run(d->ledger)->epoch,
                                      .batch = forget->batch,
                                      .first_index = forget->indices[i]});
}

void trainer_refuse(ledger_driver *d, const msg_refuse *refusal) {
    ledger_job_row job;
    if (!ledger_find_job(d->ledger, refusal->batch, (uint32_t)refusal->index, &job))
        return;
    if (!ledger_is_placeholder(&job) &&
        (job.state != LEDGER_JOB_DONE || job.lease != refusal->lease)) {
        /* It may have been refused before, or the ledger may be newer than the result. */
        driver_queue_outcome(d, (job_key){job.batch, job.index});
        return;
    }
    const peer *actor = roster_find(d->roster, job.actor);
    if (actor)
        faults_note(&d->faults, actor, refusal->why);
    driver_put_failure_text(d, &job, refusal->why);
    run_again(d, &job);
}
