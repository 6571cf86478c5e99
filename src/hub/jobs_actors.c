/* The actors' frames about jobs: grants out; progress, results and failures in. */
#include "hub/jobs.h"

#define GRANT_BACKLOG MIB

static peer *find_actor(const hub *h, uint64_t id) {
    peer *p = peers_find(h, id);
    return p && p->joined ? p : NULL;
}

void actors_queue_grant(hub *h, const ledger_action *grant) {
    job_service *j = &h->jobs;
    if (ARRAY_RESERVE(j->unsent, j->unsent_capacity, j->unsent_count))
        j->unsent[j->unsent_count++] =
            (unsent_grant){grant->job.actor, grant->job.lease, grant->batch.min_version};
    else
        jobs_out_of_memory(h);
}

void actors_revoke(hub *h, const ledger_job_row *job) {
    const peer *actor = find_actor(h, job->actor);
    if (actor)
        id_send(actor->control, MSG_REVOKE, job->lease);
}

static void send_grant(const peer *actor, const ledger_job_row *job, uint64_t min_version) {
    job_service *j = &actor->hub->jobs;
    buffer *out = conn_begin(actor->control, MSG_GRANT);
    buffer_put_u64(out, job->lease);
    buffer_put_varint(out, job->batch);
    buffer_put_varint(out, job->index);
    buffer_put_varint(out, min_version);
    buffer_put_u8(out, ledger_run(j->ledger)->options.in_flight);
    buffer_put_varint(out, job->size);
    ledger_db_get(j->db, job->batch, job->index, JOB_PAYLOAD, out);
    conn_end(actor->control);
}

/* An engine's worth of large jobs is more than a connection may queue, so grants wait for room. */
void actors_settle(hub *h) {
    job_service *j = &h->jobs;
    const peer *actor = NULL;
    size_t kept = 0;
    for (size_t i = 0; i < j->unsent_count; i++) {
        unsent_grant grant = j->unsent[i];
        if (!actor || actor->hello.client != grant.actor)
            actor = find_actor(h, grant.actor);
        ledger_job_row job;
        if (!actor || !ledger_find_lease(j->ledger, grant.actor, grant.lease, &job))
            continue;
        if (conn_backlog(actor->control) < GRANT_BACKLOG)
            send_grant(actor, &job, grant.min_version);
        else
            j->unsent[kept++] = grant;
    }
    j->unsent_count = kept;
}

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
        jobs_step(p->hub, event_from(p, LEDGER_REPORT));
}

void actors_on_gone(peer *p) {
    if (p->joined)
        jobs_step(p->hub, event_from(p, LEDGER_DISCONNECT));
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
    spw_status status = jobs_step_with(p->hub, event, (baggage){0}, NULL, err);
    if (draining)
        jobs_step(p->hub, event_from(p, LEDGER_DRAIN));
    return status == SPW_MISMATCH ? SPW_OK : status;
}

static void answer_ending(const peer *p, uint64_t lease, const char *refusal) {
    buffer *out = conn_begin(p->control, MSG_VERDICT);
    buffer_put_u64(out, lease);
    buffer_put_text(out, refusal);
    conn_end(p->control);
}

/* False if the actor does not hold the lease. */
static bool fail_job(peer *p, ledger_event event, const char *reason) {
    job_service *j = &p->hub->jobs;
    ledger_job_row job;
    if (!ledger_find_lease(j->ledger, event.actor, event.lease, &job))
        return false;
    spw_error why;
    error_set(&why, SPW_REFUSED, "%s on %s", reason, p->hello.name);
    ledger_db_put(j->db, job.batch, job.index, JOB_COMPLAINT,
                  (slice){(const uint8_t *)why.message, strlen(why.message)});
    event.kind = LEDGER_FAIL;
    jobs_step(p->hub, event);
    return true;
}

static spw_status settle_result(peer *p, ledger_event event, slice result, spw_error *err) {
    /* It is stored as OUTCOME spells it. */
    buffer stored = {0};
    buffer_put_text(&stored, p->hello.name);
    buffer_put(&stored, result.data, result.size);
    ledger_verdict verdict = LEDGER_NO_VERDICT;
    spw_status status = buffer_status(&stored, err);
    if (status == SPW_OK)
        status = jobs_step_with(p->hub, event, (baggage){.result = buffer_slice(&stored)}, &verdict,
                                err);
    buffer_free(&stored);
    TRY(status);
    bool taken = verdict == LEDGER_ACCEPTED || verdict == LEDGER_REPEATED;
    answer_ending(p, event.lease, taken ? "" : ledger_verdict_name(verdict));
    return SPW_OK;
}

static spw_status take_result(peer *p, ledger_event event, reader *body, spw_error *err) {
    const job_service *j = &p->hub->jobs;
    ledger_weights used[MAX_RESULT_VERSIONS];
    const uint8_t *start = body->at;
    event.used = used;
    event.count = read_bounded(body, MAX_RESULT_VERSIONS);
    for (size_t i = 0; i < event.count; i++) {
        holding weights = holding_read(body);
        used[i] = (ledger_weights){ledger_number(weights.version), weights.digest};
    }
    size_t payload_size = read_blob(body).size;
    body->failed |= payload_size > MAX_PAYLOAD_BYTES;
    TRY(message_check(body, err));
    slice result = {start, (size_t)(body->at - start)};
    if (ledger_db_stored_bytes(j->db) + result.size <= j->max_stored_bytes ||
        !fail_job(p, event, "the hub's ledger had no room for the result made"))
        return settle_result(p, event, result, err);
    answer_ending(p, event.lease, "the ledger is full");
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
    if (type == MSG_FAIL) {
        fail_job(p, event, reason);
        answer_ending(p, event.lease, "");
    } else {
        jobs_step(p->hub, event);
    }
    return SPW_OK;
}

spw_status actors_on_frame(peer *p, unsigned type, reader *body, spw_error *err) {
    if (type == MSG_JOIN)
        return take_join(p, body, err);
    if (!p->joined)
        return message_unexpected(type, err);
    switch (type) {
    case MSG_PROGRESS:
    case MSG_RESULT:
    case MSG_FAIL:
        return hear_of_lease(p, type, body, err);
    case MSG_DRAIN:
        jobs_step(p->hub, event_from(p, LEDGER_DRAIN));
        return SPW_OK;
    case MSG_LEAVE:
        p->joined = false;
        jobs_step(p->hub, event_from(p, LEDGER_LEAVE));
        empty_send(p->control, MSG_LEAVE);
        return SPW_OK;
    default:
        return message_unexpected(type, err);
    }
}
