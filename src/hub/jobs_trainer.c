/* The trainer's frames about jobs: batches in, outcomes out. */
#include "hub/jobs.h"

#include <stdlib.h>

/* One connection carries all the actors' jobs and results, so it gets a larger share of a turn. */
#define TRAINER_TURN_BYTES (8 * MIB)

static void send_dropped(conn *to, job_key key, const spw_error *why) {
    message m = {MSG_OUTCOME, .outcome = {.batch = key.batch, .index = key.index, .dropped = true}};
    memcpy(m.outcome.text, why->message, sizeof why->message);
    conn_send(to, &m);
}

static bool send_result(conn *to, job_key key, slice stored) {
    stored_result result;
    holding used[STORED_VERSIONS];
    if (!stored_result_read(stored, &result))
        return false;
    for (size_t i = 0; i < result.used_count; i++)
        used[i] = (holding){true, (int64_t)result.used[i].version, result.used[i].digest};
    message m = {MSG_OUTCOME, .outcome = {.batch = key.batch, .index = key.index}};
    memcpy(m.outcome.text, result.actor, sizeof result.actor);
    m.outcome.output = (job_output){used, result.used_count, result.payload};
    conn_send(to, &m);
    return true;
}

static void send_outcome(hub *h, job_key key) {
    conn *to = h->publisher->control;
    ledger_job_row job;
    if (!ledger_find_job(h->jobs.ledger, key.batch, key.index, &job) || !job_is_finished(&job))
        return;
    if (job.state == LEDGER_JOB_DONE) {
        buffer stored = {0};
        ledger_db_get(h->jobs.db, key.batch, key.index, JOB_RESULT, &stored);
        if (stored.failed)
            jobs_out_of_memory(h);
        else if (!send_result(to, key, buffer_slice(&stored)))
            send_dropped(to, key, &(spw_error){SPW_FORMAT, "its result is damaged in the ledger"});
        buffer_free(&stored);
        return;
    }
    buffer complaint = {0};
    if (job.cause == LEDGER_CAUSE_FAILED)
        ledger_db_get(h->jobs.db, key.batch, key.index, JOB_COMPLAINT, &complaint);
    spw_error why;
    error_set(&why, SPW_REFUSED,
              "given up after %u attempt%s, the last of which ended as \"%s\"%s%.*s", job.attempts,
              job.attempts == 1 ? "" : "s", ledger_cause_name(job.cause),
              complaint.size ? ": " : "", (int)complaint.size,
              complaint.size ? (const char *)complaint.data : "");
    buffer_free(&complaint);
    send_dropped(to, key, &why);
}

void trainer_queue_outcome(hub *h, job_key key) {
    job_service *j = &h->jobs;
    if (!h->publisher || h->publisher->hello.client != ledger_run(j->ledger)->trainer)
        return;
    if (ARRAY_RESERVE(j->outbox, j->outbox_capacity, j->outbox_count))
        j->outbox[j->outbox_count++] = key;
    else
        jobs_out_of_memory(h);
}

void trainer_on_gone(hub *h) {
    h->jobs.outbox_at = h->jobs.outbox_count = h->jobs.told_actors = 0;
    h->jobs.awaited = 0;
}

void trainer_settle(hub *h) {
    job_service *j = &h->jobs;
    if (!h->publisher)
        return;
    conn *trainer = h->publisher->control;
    conn_set_turn_bytes(trainer, TRAINER_TURN_BYTES);
    while (j->outbox_at < j->outbox_count && conn_backlog(trainer) < TRAINER_TURN_BYTES)
        send_outcome(h, j->outbox[j->outbox_at++]);
    if (j->outbox_at > j->outbox_count / 2) {
        j->outbox_count -= j->outbox_at;
        memmove(j->outbox, j->outbox + j->outbox_at, j->outbox_count * sizeof *j->outbox);
        j->outbox_at = 0;
    }
    size_t able = ledger_describe(j->ledger).able_actors;
    if (able != j->told_actors) {
        conn_send(trainer, &(message){MSG_FLEET, .fleet = able});
        j->told_actors = able;
    }
}

static void submit(peer *p, ledger_event event, const submitted_job *jobs) {
    hub *h = p->hub;
    jobs_step(h, (ledger_event){
                     .kind = LEDGER_OPEN, .trainer = p->hello.client, .options = event.options});
    event.epoch = ledger_run(h->jobs.ledger)->epoch;
    spw_error why = {.message = "its batch was released before"};
    jobs_step_with(h, event, (baggage){.jobs = jobs}, NULL, &why);
    for (uint32_t i = 0; i < event.count; i++) {
        job_key key = {event.batch, event.first_index + i};
        ledger_job_row job;
        if (jobs[i].answered)
            continue;
        if (!ledger_find_job(h->jobs.ledger, key.batch, key.index, &job))
            send_dropped(p->control, key, &why);
        else if (job_is_finished(&job))
            trainer_queue_outcome(h, key);
    }
}

static ledger_options options_of(const msg_submit *s) {
    ledger_options options = {
        .max_attempts = s->max_attempts, .deadline_ms = s->deadline_ms, .in_flight = s->in_flight};
    if (s->lease_ms) {
        options.least_lease_ms = (uint32_t)max_u64(s->lease_ms, SHORTEST_LEASE_MS);
        options.first_lease_ms = (uint32_t)min_u64(
            (uint64_t)LEDGER_FIRST_LEASE_FACTOR * options.least_lease_ms, UINT32_MAX);
    }
    return options;
}

static spw_status take_submit(peer *p, const msg_submit *s, spw_error *err) {
    uint32_t *sizes = calloc(s->count + 1, sizeof *sizes);
    bool *answered = calloc(s->count + 1, sizeof *answered);
    const spw_status status = sizes && answered ? SPW_OK : FAIL_MEMORY(err);
    for (size_t i = 0; status == SPW_OK && i < s->count; i++) {
        sizes[i] = (uint32_t)s->jobs[i].payload.size;
        answered[i] = s->jobs[i].answered;
    }
    const ledger_event event = {.kind = LEDGER_SUBMIT,
                                .options = options_of(s),
                                .batch = s->batch,
                                .min_version = s->min_version,
                                .first_index = s->first_index,
                                .sizes = sizes,
                                .answered = answered,
                                .count = s->count};
    if (status == SPW_OK)
        submit(p, event, s->jobs);
    free(sizes);
    free(answered);
    return status;
}

static void release_all_but(hub *h, const uint64_t *kept, size_t count) {
    ledger_batch_view batch;
    size_t open = 0;
    while (ledger_batch_at(h->jobs.ledger, open, &batch))
        open++;
    for (; open && ledger_batch_at(h->jobs.ledger, open - 1, &batch); open--) {
        bool keep = false;
        for (size_t i = 0; i < count; i++)
            keep |= kept[i] == batch.row.number;
        if (!keep)
            jobs_step(h, (ledger_event){.kind = LEDGER_RELEASE,
                                        .epoch = ledger_run(h->jobs.ledger)->epoch,
                                        .batch = batch.row.number});
    }
}

/* The successor opens its epoch only with its first batch, and may never submit one. */
void trainer_discard_if_replaced(hub *h) {
    if (ledger_run(h->jobs.ledger)->trainer != h->publisher_client)
        release_all_but(h, NULL, 0);
}

spw_status trainer_on_message(peer *p, const message *m, spw_error *err) {
    if (m->type == MSG_SUBMIT)
        return take_submit(p, &m->submit, err);
    if (m->type == MSG_KEEP)
        release_all_but(p->hub, m->keep.batches, m->keep.count);
    else
        p->hub->jobs.awaited = m->await + 1;
    return SPW_OK;
}
