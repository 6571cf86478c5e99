/* Drives the ledger: turns frames into its events, and its actions into rows and frames. */
#include "hub/state.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_STORED_BYTES (8 * GIB)
#define OUTCOME_BACKLOG MIB

/* The bytes that belong with an event. */
typedef struct {
    const slice *payloads;
    slice result, complaint;
} baggage;

static void queue_outcome(hub *h, uint64_t batch, uint32_t index) {
    job_service *j = &h->jobs;
    spw_error err;
    if (!h->publisher || h->publisher->hello.client != ledger_describe(j->ledger).run.trainer)
        return;
    if (ARRAY_RESERVE(j->outbox, j->outbox_capacity, j->outbox_count))
        j->outbox[j->outbox_count++] = (job_key){batch, index};
    else if (FAIL_MEMORY(&err))
        hub_fail(h, &err);
}

static bool is_finished(const ledger_job_row *job) {
    return job->state == LEDGER_JOB_DONE || job->state == LEDGER_JOB_DROPPED;
}

static void save_job(hub *h, const ledger_job_row *job, const ledger_event *event,
                     const baggage *bytes) {
    ledger_db *db = h->jobs.db;
    ledger_db_save_job(db, job);
    if (job->state == LEDGER_JOB_DONE)
        ledger_db_put(db, job->batch, job->index, JOB_RESULT, bytes->result);
    else if (event->kind == LEDGER_FAIL && job->state != LEDGER_JOB_LEASED &&
             job->cause == LEDGER_CAUSE_FAILED)
        ledger_db_put(db, job->batch, job->index, JOB_COMPLAINT, bytes->complaint);
    if (is_finished(job))
        queue_outcome(h, job->batch, job->index);
}

static void tell_actor(hub *h, const ledger_action *action) {
    const ledger_job_row *job = &action->job;
    const peer *actor = peers_find(h, job->actor);
    if (!actor || !actor->joined)
        return;
    if (action->kind == LEDGER_REVOKE) {
        id_send(actor->control, MSG_REVOKE, job->lease);
        return;
    }
    buffer *out = conn_begin(actor->control, MSG_GRANT);
    buffer_put_u64(out, job->lease);
    buffer_put_varint(out, job->batch);
    buffer_put_varint(out, job->index);
    buffer_put_varint(out, action->batch.min_version);
    buffer_put_u8(out, ledger_describe(h->jobs.ledger).run.options.in_flight);
    buffer_put_varint(out, job->size);
    ledger_db_get(h->jobs.db, job->batch, job->index, JOB_PAYLOAD, out);
    conn_end(actor->control);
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
        if (bytes->payloads)
            ledger_db_put(db, job->batch, job->index, JOB_PAYLOAD,
                          bytes->payloads[job->index - event->first_index]);
        break;
    case LEDGER_SAVE_JOB:
        save_job(h, job, event, bytes);
        break;
    case LEDGER_GRANT:
    case LEDGER_REVOKE:
        tell_actor(h, action);
        break;
    default:
        break;
    }
}

static spw_status step_with(hub *h, ledger_event event, baggage bytes, ledger_verdict *verdict,
                            spw_error *err) {
    ledger_outcome outcome;
    spw_status status = ledger_step(h->jobs.ledger, &event, h->loop.now, &outcome, err);
    if (status == SPW_NO_MEMORY)
        hub_fail(h, err);
    for (size_t i = 0; i < outcome.count; i++)
        carry_out(h, &outcome.actions[i], &event, &bytes);
    if (verdict)
        *verdict = outcome.verdict;
    return status;
}

/* For events that the ledger may decline without anyone needing to know. */
static void step(hub *h, ledger_event event) {
    spw_error ignored;
    step_with(h, event, (baggage){0}, NULL, &ignored);
}

/* ---- The trainer ---- */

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
    if (!ledger_find_job(h->jobs.ledger, key.batch, key.index, &job) || !is_finished(&job))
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
              "given up after %u attempts, the last of which ended as \"%s\"%s%.*s", job.attempts,
              ledger_cause_name(job.cause), complaint.size ? ": " : "", (int)complaint.size,
              complaint.size ? (const char *)complaint.data : "");
    buffer_free(&complaint);
    send_dropped(to, key, why.message);
}

typedef struct {
    slice *payloads;
    uint32_t *sizes;
    bool *answered; /* the trainer has the outcome already */
} submission;

static spw_status submit(peer *p, ledger_event event, reader *body, const submission *jobs,
                         spw_error *err) {
    hub *h = p->hub;
    for (size_t i = 0; i < event.count; i++) {
        jobs->answered[i] = read_u8(body);
        jobs->payloads[i] = read_blob(body);
        jobs->sizes[i] = (uint32_t)jobs->payloads[i].size;
    }
    TRY(message_check(body, err));
    step(h,
         (ledger_event){.kind = LEDGER_OPEN, .trainer = p->hello.client, .options = event.options});
    event.epoch = ledger_describe(h->jobs.ledger).run.epoch;
    event.sizes = jobs->sizes;
    spw_error why = {0};
    step_with(h, event, (baggage){.payloads = jobs->payloads}, NULL, &why);
    for (uint32_t i = 0; i < event.count; i++) {
        job_key key = {event.batch, event.first_index + i};
        ledger_job_row job;
        if (!ledger_find_job(h->jobs.ledger, key.batch, key.index, &job))
            send_dropped(p->control, key, why.message);
        else if (is_finished(&job) && !jobs->answered[i])
            queue_outcome(h, key.batch, key.index);
    }
    return SPW_OK;
}

static spw_status take_submit(peer *p, reader *body, spw_error *err) {
    ledger_event event = {.kind = LEDGER_SUBMIT};
    event.options.max_attempts = (uint32_t)read_bounded(body, UINT32_MAX);
    event.options.least_lease_ms = (uint32_t)read_bounded(body, UINT32_MAX);
    event.options.deadline_ms = (uint32_t)read_bounded(body, UINT32_MAX);
    event.options.in_flight = read_u8(body);
    event.batch = read_bounded(body, INT64_MAX);
    event.min_version = read_bounded(body, INT64_MAX);
    event.first_index = (uint32_t)read_bounded(body, INT32_MAX);
    event.count = read_bounded(body, min_u64(body->left, MAX_PAYLOAD_BYTES / 8));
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

static spw_status take_keep(peer *p, reader *body, spw_error *err) {
    hub *h = p->hub;
    uint64_t kept[MAX_OPEN_BATCHES];
    size_t count = read_bounded(body, MAX_OPEN_BATCHES);
    for (size_t i = 0; i < count; i++)
        kept[i] = read_varint(body);
    TRY(message_check(body, err));
    const ledger_view view = ledger_describe(h->jobs.ledger);
    ledger_batch_view batch;
    for (size_t at = view.batches; at-- > 0 && ledger_batch_at(h->jobs.ledger, at, &batch);) {
        bool keep = false;
        for (size_t i = 0; i < count; i++)
            keep |= kept[i] == batch.row.number;
        if (!keep)
            step(h, (ledger_event){.kind = LEDGER_RELEASE,
                                   .epoch = view.run.epoch,
                                   .batch = batch.row.number});
    }
    return SPW_OK;
}

/* ---- Actors ---- */

static uint64_t ledger_number(int64_t version) {
    return version == SPW_NO_VERSION ? LEDGER_NO_VERSION : (uint64_t)version;
}

static ledger_event event_from(const peer *p, ledger_event_kind kind) {
    return (ledger_event){.kind = kind,
                          .actor = p->hello.client,
                          .report = {.active = {ledger_number(p->active.version), p->active.digest},
                                     .staged = ledger_number(p->staged),
                                     .bandwidth = p->delivery.need.bandwidth,
                                     .capacity = p->capacity}};
}

void jobs_on_report(peer *p) {
    if (p->joined)
        step(p->hub, event_from(p, LEDGER_REPORT));
}

void jobs_on_gone(peer *p) {
    job_service *j = &p->hub->jobs;
    if (p->hello.purpose == FOR_PUBLISHER)
        j->outbox_at = j->outbox_count = j->told_actors = 0;
    if (p->joined)
        step(p->hub, event_from(p, LEDGER_DISCONNECT));
}

static spw_status take_join(peer *p, reader *body, spw_error *err) {
    uint64_t leases[MAX_HELD_LEASES];
    bool draining = read_u8(body);
    ledger_event event = event_from(p, LEDGER_JOIN);
    event.leases = leases;
    event.count = read_bounded(body, MAX_HELD_LEASES);
    for (size_t i = 0; i < event.count; i++)
        leases[i] = read_u64(body);
    TRY(message_check(body, err));
    p->joined = true;
    /* Weights that are no version of this run only mean no jobs until it has caught up. */
    spw_status status = step_with(p->hub, event, (baggage){0}, NULL, err);
    if (draining)
        step(p->hub, event_from(p, LEDGER_DRAIN));
    return status == SPW_MISMATCH ? SPW_OK : status;
}

static void answer_ending(const peer *p, uint64_t lease, const char *refusal) {
    buffer *out = conn_begin(p->control, MSG_VERDICT);
    buffer_put_u64(out, lease);
    buffer_put_text(out, refusal);
    conn_end(p->control);
}

static void fail_job(peer *p, ledger_event event, const char *reason, const char *refusal) {
    spw_error why;
    error_set(&why, SPW_REFUSED, "%s on %s", reason, p->hello.name);
    event.kind = LEDGER_FAIL;
    baggage bytes = {.complaint = {(const uint8_t *)why.message, strlen(why.message)}};
    spw_error ignored;
    step_with(p->hub, event, bytes, NULL, &ignored);
    answer_ending(p, event.lease, refusal);
}

static spw_status take_result(peer *p, ledger_event event, reader *body, spw_error *err) {
    ledger_weights used[MAX_RESULT_VERSIONS];
    const uint8_t *start = body->at;
    event.used = used;
    event.count = read_bounded(body, MAX_RESULT_VERSIONS);
    for (size_t i = 0; i < event.count; i++) {
        holding weights = holding_read(body);
        used[i] = (ledger_weights){ledger_number(weights.version), weights.digest};
    }
    body->failed |= read_blob(body).size > MAX_PAYLOAD_BYTES;
    TRY(message_check(body, err));
    size_t size = (size_t)(body->at - start);
    if (ledger_db_stored_bytes(p->hub->jobs.db) + size > MAX_STORED_BYTES) {
        fail_job(p, event, "the ledger was full", "the ledger is full");
        return SPW_OK;
    }
    /* It is stored as OUTCOME spells it. */
    buffer stored = {0};
    buffer_put_text(&stored, p->hello.name);
    buffer_put(&stored, start, size);
    ledger_verdict verdict;
    spw_status status = buffer_status(&stored, err);
    if (status == SPW_OK)
        status =
            step_with(p->hub, event, (baggage){.result = buffer_slice(&stored)}, &verdict, err);
    buffer_free(&stored);
    TRY(status);
    bool taken = verdict == LEDGER_ACCEPTED || verdict == LEDGER_REPEATED;
    answer_ending(p, event.lease, taken ? "" : ledger_verdict_name(verdict));
    return SPW_OK;
}

static spw_status hear_of_lease(peer *p, unsigned type, reader *body, spw_error *err) {
    ledger_event event = event_from(p, type == MSG_RESULT ? LEDGER_RESULT : LEDGER_PROGRESS);
    event.lease = read_u64(body);
    event.tokens = read_bounded(body, UINT32_MAX);
    if (type == MSG_RESULT)
        return take_result(p, event, body, err);
    char reason[256];
    if (type == MSG_FAIL)
        read_text(body, reason, sizeof reason);
    TRY(message_check(body, err));
    if (type == MSG_FAIL)
        fail_job(p, event, reason, "");
    else
        step(p->hub, event);
    return SPW_OK;
}

spw_status jobs_on_frame(peer *p, unsigned type, reader *body, spw_error *err) {
    if (p == p->hub->publisher)
        return type == MSG_SUBMIT ? take_submit(p, body, err)
               : type == MSG_KEEP ? take_keep(p, body, err)
                                  : message_unexpected(type, err);
    if (type == MSG_JOIN)
        return take_join(p, body, err);
    if (p->joined && (type == MSG_PROGRESS || type == MSG_RESULT || type == MSG_FAIL))
        return hear_of_lease(p, type, body, err);
    if (!p->joined || (type != MSG_DRAIN && type != MSG_LEAVE))
        return message_unexpected(type, err);
    p->joined = type == MSG_DRAIN;
    step(p->hub, event_from(p, type == MSG_DRAIN ? LEDGER_DRAIN : LEDGER_LEAVE));
    return SPW_OK;
}

/* ---- Each turn ---- */

void jobs_tell_versions(hub *h) {
    for (const store_entry *entry; (entry = store_find(&h->store, h->jobs.told_version + 1));) {
        const spw_version *v = &entry->version;
        h->jobs.told_version = v->number;
        step(h, (ledger_event){.kind = LEDGER_VERSION,
                               .weights = {(uint64_t)v->number, v->digest},
                               .bytes = v->delta_bytes});
    }
}

static void tell_trainer(hub *h) {
    job_service *j = &h->jobs;
    conn *trainer = h->publisher->control;
    while (j->outbox_at < j->outbox_count && conn_backlog(trainer) < OUTCOME_BACKLOG)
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

void jobs_settle(hub *h) {
    if (h->loop.now >= ledger_deadline(h->jobs.ledger))
        step(h, (ledger_event){.kind = LEDGER_TICK});
    if (h->publisher)
        tell_trainer(h);
    spw_error err;
    if (ledger_db_commit(h->jobs.db, &err) != SPW_OK) {
        error_prefix(&err, "cannot write the ledger");
        hub_fail(h, &err);
    }
}

spw_status jobs_open(hub *h, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, h->folder, LEDGER_FILE, err));
    TRY(ledger_open(&h->jobs.ledger, err));
    h->loop.now = clock_ms();
    TRY(ledger_db_open(path, h->jobs.ledger, h->loop.now, &h->jobs.db, err));
    h->jobs.told_version = h->store.count ? h->store.entries[0].version.number - 1 : SPW_NO_VERSION;
    jobs_tell_versions(h);
    return ledger_db_commit(h->jobs.db, err);
}

void jobs_close(hub *h) {
    ledger_db_close(h->jobs.db);
    ledger_close(h->jobs.ledger);
    free(h->jobs.outbox);
}
