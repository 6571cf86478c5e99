#include "hub/jobs/actors.h"

#include "hub/jobs/stored_result.h"

#include <stdio.h>

static uint64_t ledger_number(int64_t version) {
    return version == SPW_NO_VERSION ? LEDGER_NO_VERSION : (uint64_t)version;
}

static ledger_event event_from(const actor_link *a, ledger_event_kind kind) {
    const msg_report *report = &a->state->report;
    return (ledger_event){
        .kind = kind,
        .actor = a->peer->hello.client,
        .round_trip_ms = kind == LEDGER_JOIN || kind == LEDGER_REPORT
                             ? conn_round_trip_us(a->peer->control) / 1000
                             : 0,
        .report = {.active = {ledger_number(report->active.version), report->active.digest},
                   .staged = ledger_number(report->staged),
                   .bandwidth = a->state->delivery.need.bandwidth,
                   .capacity = report->capacity}};
}

void actor_on_leave(const actor_link *a) {
    if (a->driver->is_actor[a->peer->slot])
        driver_step(a->driver, event_from(a, LEDGER_DISCONNECT));
    driver_set_actor(a->driver, a->peer, false);
}

static spw_status take_join(const actor_link *a, const msg_join *join, spw_error *err) {
    ledger_event event = event_from(a, LEDGER_JOIN);
    event.leases = join->leases;
    event.count = join->count;
    event.task = join->task;
    driver_set_actor(a->driver, a->peer, true);
    /* An actor with unknown weights may join. It gets no jobs until it has caught up. */
    spw_status status = driver_step_with(a->driver, event, (event_bytes){0}, NULL, err);
    if (join->draining)
        driver_step(a->driver, event_from(a, LEDGER_DRAIN));
    return status == SPW_MISMATCH ? SPW_OK : status;
}

static void send_verdict(const actor_link *a, uint64_t lease, const char *refusal) {
    message m = {MSG_VERDICT, .verdict.lease = lease};
    snprintf(m.verdict.refusal, sizeof m.verdict.refusal, "%s", refusal);
    driver_reply(a->driver, a->peer, &m);
}

static ledger_event lease_event(const actor_link *a, ledger_event_kind kind, uint64_t lease,
                                uint64_t tokens) {
    ledger_event event = event_from(a, kind);
    event.lease = lease;
    event.tokens = tokens;
    return event;
}

/* False if the actor does not hold the lease. */
static bool fail_job(const actor_link *a, ledger_event event, const char *reason) {
    ledger_job_row job;
    if (!ledger_find_lease(a->driver->ledger, event.actor, event.lease, &job))
        return false;
    spw_error why;
    error_set(&why, SPW_REFUSED, "%s on %s", reason, a->peer->hello.name);
    driver_put_failure_text(a->driver, &job, why.message);
    event.kind = LEDGER_FAIL;
    driver_step(a->driver, event);
    faults_on_failure(&a->driver->faults, a->peer, reason, a->driver->ledger);
    return true;
}

static spw_status judge_result(const actor_link *a, ledger_event event, slice stored,
                               spw_error *err) {
    if (driver_stored_bytes(a->driver) + stored.size > a->max_stored_bytes &&
        fail_job(a, event, "the hub's ledger had no room for the result made")) {
        send_verdict(a, event.lease, "the ledger is full");
        return SPW_OK;
    }
    ledger_job_row job;
    const bool is_held = ledger_find_lease(a->driver->ledger, event.actor, event.lease, &job);
    ledger_verdict verdict;
    TRY(driver_step_with(a->driver, event, (event_bytes){.result = stored}, &verdict, err));
    bool taken = verdict == LEDGER_ACCEPTED || verdict == LEDGER_REPEATED;
    if (is_held && verdict > LEDGER_NO_LEASE) {
        driver_put_failure_text(a->driver, &job, ledger_verdict_name(verdict));
        faults_on_failure(&a->driver->faults, a->peer, ledger_verdict_name(verdict),
                          a->driver->ledger);
    }
    send_verdict(a, event.lease, taken ? "" : ledger_verdict_name(verdict));
    return SPW_OK;
}

static spw_status take_result(const actor_link *a, const msg_result *sent, spw_error *err) {
    stored_result result;
    memcpy(result.actor, a->peer->hello.name, sizeof a->peer->hello.name);
    result.used_count = sent->output.used_count;
    result.payload = sent->output.payload;
    for (size_t i = 0; i < result.used_count; i++) {
        const holding *used = &sent->output.used[i];
        result.used[i] = (ledger_weights){ledger_number(used->version), used->digest};
    }
    ledger_event event = lease_event(a, LEDGER_RESULT, sent->lease, sent->tokens);
    event.used = result.used;
    event.count = result.used_count;
    buffer stored = {0};
    stored_result_write(&result, &stored);
    spw_status status =
        stored.failed ? FAIL_MEMORY(err) : judge_result(a, event, buffer_slice(&stored), err);
    buffer_free(&stored);
    return status;
}

spw_status actor_on_message(const actor_link *a, const message *m, spw_error *err) {
    if (m->type == MSG_JOIN)
        return take_join(a, &m->join, err);
    if (!a->driver->is_actor[a->peer->slot])
        return m->type == MSG_REPORT ? SPW_OK : message_unexpected(m->type, err);
    switch (m->type) {
    case MSG_REPORT:
        driver_step(a->driver, event_from(a, LEDGER_REPORT));
        return SPW_OK;
    case MSG_PROGRESS:
        driver_step(a->driver,
                    lease_event(a, LEDGER_PROGRESS, m->progress.lease, m->progress.tokens));
        return SPW_OK;
    case MSG_RESULT:
        return take_result(a, &m->result, err);
    case MSG_FAIL:
        fail_job(a, lease_event(a, LEDGER_FAIL, m->fail.lease, m->fail.tokens), m->fail.why);
        send_verdict(a, m->fail.lease, "");
        return SPW_OK;
    case MSG_HAND_BACK:
        driver_step(a->driver, lease_event(a, LEDGER_HAND_BACK, m->recall, 0));
        return SPW_OK;
    case MSG_DRAIN:
        driver_step(a->driver, event_from(a, LEDGER_DRAIN));
        return SPW_OK;
    case MSG_LEAVE:
        driver_set_actor(a->driver, a->peer, false);
        driver_step(a->driver, event_from(a, LEDGER_LEAVE));
        driver_reply(a->driver, a->peer, &(message){.type = MSG_LEAVE});
        return SPW_OK;
    default:
        return message_unexpected(m->type, err);
    }
}

void actor_note_transfers(const actor_link *a) {
    if (!a->driver->is_actor[a->peer->slot])
        return;
    const transfers moving = conn_transfers(a->peer->control);
    ledger_event event = event_from(a, LEDGER_TRANSFER);
    event.is_result = moving.inward;
    if (moving.inward || moving.outward)
        driver_step(a->driver, event);
}
