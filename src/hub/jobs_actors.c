/* The actors' frames about jobs: grants out; progress, results and failures in. */
#include "hub/jobs.h"

#include <stdio.h>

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
        conn_send(actor->control, &(message){MSG_REVOKE, .revoke = job->lease});
}

static void send_grant(const peer *actor, const ledger_job_row *job, uint64_t min_version) {
    job_service *j = &actor->hub->jobs;
    buffer payload = {0};
    ledger_db_get(j->db, job->batch, job->index, JOB_PAYLOAD, &payload);
    const msg_grant grant = {job->lease,
                             job->batch,
                             job->index,
                             min_version,
                             ledger_run(j->ledger)->options.in_flight,
                             buffer_slice(&payload)};
    if (payload.failed)
        jobs_out_of_memory(actor->hub);
    conn_send(actor->control, &(message){MSG_GRANT, .grant = grant});
    buffer_free(&payload);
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

static spw_status take_join(peer *p, const msg_join *join, spw_error *err) {
    ledger_event event = event_from(p, LEDGER_JOIN);
    event.leases = join->leases;
    event.count = join->count;
    p->joined = true;
    /* Weights that are no version of this run only mean no jobs until it has caught up. */
    spw_status status = jobs_step_with(p->hub, event, (baggage){0}, NULL, err);
    if (join->draining)
        jobs_step(p->hub, event_from(p, LEDGER_DRAIN));
    return status == SPW_MISMATCH ? SPW_OK : status;
}

static void answer_ending(const peer *p, uint64_t lease, const char *refusal) {
    message m = {MSG_VERDICT, .verdict.lease = lease};
    snprintf(m.verdict.refusal, sizeof m.verdict.refusal, "%s", refusal);
    conn_send(p->control, &m);
}

static ledger_event lease_event(const peer *p, ledger_event_kind kind, uint64_t lease,
                                uint64_t tokens) {
    ledger_event event = event_from(p, kind);
    event.lease = lease;
    event.tokens = tokens;
    return event;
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

static spw_status judge_result(peer *p, ledger_event event, slice stored, spw_error *err) {
    const job_service *j = &p->hub->jobs;
    if (ledger_db_stored_bytes(j->db) + stored.size > j->max_stored_bytes &&
        fail_job(p, event, "the hub's ledger had no room for the result made")) {
        answer_ending(p, event.lease, "the ledger is full");
        return SPW_OK;
    }
    ledger_verdict verdict;
    TRY(jobs_step_with(p->hub, event, (baggage){.result = stored}, &verdict, err));
    bool taken = verdict == LEDGER_ACCEPTED || verdict == LEDGER_REPEATED;
    answer_ending(p, event.lease, taken ? "" : ledger_verdict_name(verdict));
    return SPW_OK;
}

static spw_status take_result(peer *p, const msg_result *sent, spw_error *err) {
    stored_result result;
    memcpy(result.actor, p->hello.name, sizeof p->hello.name);
    result.used_count = sent->output.used_count;
    result.payload = sent->output.payload;
    for (size_t i = 0; i < result.used_count; i++) {
        const holding *used = &sent->output.used[i];
        result.used[i] = (ledger_weights){ledger_number(used->version), used->digest};
    }
    ledger_event event = lease_event(p, LEDGER_RESULT, sent->lease, sent->tokens);
    event.used = result.used;
    event.count = result.used_count;
    buffer stored = {0};
    stored_result_write(&result, &stored);
    spw_status status =
        stored.failed ? FAIL_MEMORY(err) : judge_result(p, event, buffer_slice(&stored), err);
    buffer_free(&stored);
    return status;
}

spw_status actors_on_message(peer *p, const message *m, spw_error *err) {
    if (m->type == MSG_JOIN)
        return take_join(p, &m->join, err);
    if (!p->joined)
        return message_unexpected(m->type, err);
    switch (m->type) {
    case MSG_PROGRESS:
        jobs_step(p->hub, lease_event(p, LEDGER_PROGRESS, m->progress.lease, m->progress.tokens));
        return SPW_OK;
    case MSG_RESULT:
        return take_result(p, &m->result, err);
    case MSG_FAIL:
        fail_job(p, lease_event(p, LEDGER_FAIL, m->fail.lease, m->fail.tokens), m->fail.why);
        answer_ending(p, m->fail.lease, "");
        return SPW_OK;
    case MSG_DRAIN:
        jobs_step(p->hub, event_from(p, LEDGER_DRAIN));
        return SPW_OK;
    case MSG_LEAVE:
        p->joined = false;
        jobs_step(p->hub, event_from(p, LEDGER_LEAVE));
        conn_send(p->control, &(message){.type = MSG_LEAVE});
        return SPW_OK;
    default:
        return message_unexpected(m->type, err);
    }
}
