/* The trainer's frames about jobs: batches in, outcomes out. */
#include "hub/jobs.h"

#include <stdlib.h>

/* One connection carries all the actors' jobs and results, so it gets a larger share of a turn. */
#define TRAINER_TURN_BYTES (8 * MIB)
#define LEAST_LEASES_IN_THE_FIRST 12

static void send_dropped(conn *to, job_key key, const char *why) {
    buffer *out = conn_begin(to, MSG_OUTCOME);
    buffer_put_varint(out, key.batch);
    buffer_put_varint(out, key.index);
    buffer_put_u8(out, true);
    buffer_put_text(out, why);
    conn_end(to);
}

static void send_outcome(hub *h, job_key key) {
    conn *to = h->publisher->control;
    ledger_job_row job;
    if (!ledger_find_job(h->jobs.ledger, key.batch, key.index, &job) || !job_is_finished(&job))
        return;
    if (job.state == LEDGER_JOB_DONE) {
        buffer *out = conn_begin(to, MSG_OUTCOME);
        buffer_put_varint(out, key.batch);
        buffer_put_varint(out, key.index);
        buffer_put_u8(out, false);
        ledger_db_get(h->jobs.db, key.batch, key.index, JOB_RESULT, out);
        conn_end(to);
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
    send_dropped(to, key, why.message);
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
        buffer_put_varint(conn_begin(trainer, MSG_FLEET), able);
        conn_end(trainer);
        j->told_actors = able;
    }
}

typedef struct {
    slice *payloads;
    uint32_t *sizes;
    bool *answered; /* the trainer has the outcome already, and sends no payload */
} submission;

static spw_status submit(peer *p, ledger_event event, reader *body, const submission *jobs,
                         spw_error *err) {
    hub *h = p->hub;
    for (size_t i = 0; i < event.count; i++) {
        jobs->answered[i] = read_u8(body);
        jobs->payloads[i] = read_blob(body);
        jobs->sizes[i] = (uint32_t)jobs->payloads[i].size;
        body->failed |= jobs->payloads[i].size > MAX_PAYLOAD_BYTES;
    }
    TRY(message_check(body, err));
    jobs_step(h, (ledger_event){
                     .kind = LEDGER_OPEN, .trainer = p->hello.client, .options = event.options});
    event.epoch = ledger_run(h->jobs.ledger)->epoch;
    event.sizes = jobs->sizes;
    event.answered = jobs->answered;
    spw_error why = {.message = "its batch was released before"};
    jobs_step_with(h, event, (baggage){.payloads = jobs->payloads}, NULL, &why);
    for (uint32_t i = 0; i < event.count; i++) {
        job_key key = {event.batch, event.first_index + i};
        ledger_job_row job;
        if (jobs->answered[i])
            continue;
        if (!ledger_find_job(h->jobs.ledger, key.batch, key.index, &job))
            send_dropped(p->control, key, why.message);
        else if (job_is_finished(&job))
            trainer_queue_outcome(h, key);
    }
    return SPW_OK;
}

static ledger_options read_options(reader *body) {
    ledger_options options = {.max_attempts = (uint32_t)read_bounded(body, UINT32_MAX)};
    uint64_t lease_ms = read_bounded(body, UINT32_MAX);
    options.deadline_ms = (uint32_t)read_bounded(body, UINT32_MAX);
    options.in_flight = read_u8(body);
    if (lease_ms) {
        options.least_lease_ms = (uint32_t)max_u64(lease_ms, SHORTEST_LEASE_MS);
        options.first_lease_ms = (uint32_t)min_u64(
            (uint64_t)LEAST_LEASES_IN_THE_FIRST * options.least_lease_ms, UINT32_MAX);
    }
    return options;
}

static spw_status take_submit(peer *p, reader *body, spw_error *err) {
    ledger_event event = {.kind = LEDGER_SUBMIT, .options = read_options(body)};
    event.batch = read_bounded(body, INT64_MAX);
    event.min_version = read_bounded(body, INT64_MAX);
    event.first_index = (uint32_t)read_bounded(body, INT32_MAX);
    event.count = read_bounded(body, min_u64(body->left, MAX_OPEN_JOBS));
    submission jobs = {calloc(event.count + 1, sizeof *jobs.payloads),
                       calloc(event.count + 1, sizeof *jobs.sizes),
                       calloc(event.count + 1, sizeof *jobs.answered)};
    spw_status status = jobs.payloads && jobs.sizes && jobs.answered
                            ? submit(p, event, body, &jobs, err)
                            : FAIL_MEMORY(err);
    free(jobs.payloads);
    free(jobs.sizes);
    free(jobs.answered);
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

static spw_status take_keep(peer *p, reader *body, spw_error *err) {
    uint64_t kept[MAX_OPEN_BATCHES];
    size_t count = read_bounded(body, MAX_OPEN_BATCHES);
    for (size_t i = 0; i < count; i++)
        kept[i] = read_varint(body);
    TRY(message_check(body, err));
    release_all_but(p->hub, kept, count);
    return SPW_OK;
}

static spw_status take_await(peer *p, reader *body, spw_error *err) {
    p->hub->jobs.awaited = read_bounded(body, INT64_MAX) + 1;
    return message_check(body, err);
}

spw_status trainer_on_frame(peer *p, unsigned type, reader *body, spw_error *err) {
    return type == MSG_SUBMIT  ? take_submit(p, body, err)
           : type == MSG_KEEP  ? take_keep(p, body, err)
           : type == MSG_AWAIT ? take_await(p, body, err)
                               : message_unexpected(type, err);
}
