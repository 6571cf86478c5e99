#include "ledger/state.h"

#include <stdlib.h>

spw_status ledger_open(ledger **out, spw_error *err) {
    ledger *l = *out = calloc(1, sizeof *l);
    if (!l)
        return FAIL_MEMORY(err);
    l->run.options = options_with_defaults(l->run.options);
    l->next_lease = 1;
    l->head = LEDGER_NO_VERSION;
    for (size_t i = 0; i < LEDGER_KEPT_VERSIONS; i++)
        l->versions[i].weights.version = LEDGER_NO_VERSION;
    l->schedule_due = LEDGER_NEVER;
    return SPW_OK;
}

void ledger_close(ledger *l) {
    if (!l)
        return;
    batches_free(l);
    for (size_t i = 0; i < l->actor_count; i++)
        free(l->actors[i]);
    map_free(&l->actors_by_id);
    map_free(&l->jobs_by_lease);
    map_free(&l->repeats);
    conversations_free(&l->conversations);
    timers_free(&l->expiries);
    free(l->repeat_ring);
    free(l->actions);
    free(l);
}

void ledger_emit(ledger *l, ledger_action action) {
    if (ARRAY_RESERVE(l->actions, l->action_capacity, l->action_count))
        l->actions[l->action_count++] = action;
    else
        l->out_of_memory = true;
}

void ledger_emit_job(ledger *l, ledger_action_kind kind, const job *j) {
    ledger_emit(l, (ledger_action){.kind = kind, .batch = j->batch->row, .job = j->row});
}

const version_record *ledger_version(const ledger *l, uint64_t version) {
    const version_record *record = &l->versions[version % LEDGER_KEPT_VERSIONS];
    return version != LEDGER_NO_VERSION && record->weights.version == version ? record : NULL;
}

static spw_status commit_version(ledger *l, const ledger_event *event, spw_error *err) {
    uint64_t version = event->weights.version;
    if (version == LEDGER_NO_VERSION || (l->head != LEDGER_NO_VERSION && version <= l->head))
        return FAIL(err, SPW_INVALID, "version numbers must grow");
    l->head = version;
    usage_note_version(l);
    l->delta_bytes += event->bytes;
    l->versions[version % LEDGER_KEPT_VERSIONS] =
        (version_record){event->weights, l->delta_bytes, l->now};
    return SPW_OK;
}

static spw_status handle_actor_event(ledger *l, const ledger_event *event, ledger_verdict *verdict,
                                     spw_error *err) {
    actor *a = map_get(&l->actors_by_id, event->actor);
    if (!a || !a->connected) {
        /* An actor's connection closes after it has left, so a late event is not an error. */
        if (event->kind == LEDGER_DISCONNECT || (!a && event->kind == LEDGER_LEAVE))
            return SPW_OK;
        if (event->kind != LEDGER_LEAVE)
            return FAIL(err, SPW_INVALID, "the actor has not joined");
    }
    if (a->silent)
        schedule_soon(l);
    a->silent = false;
    switch (event->kind) {
    case LEDGER_REPORT:
        return actor_report(l, a, event, err);
    case LEDGER_DRAIN:
        actor_drain(l, a);
        return SPW_OK;
    case LEDGER_DISCONNECT:
        actor_disconnect(l, a);
        return SPW_OK;
    case LEDGER_LEAVE:
        actor_leave(l, a);
        return SPW_OK;
    case LEDGER_PROGRESS:
        lease_progress(l, a, event);
        return SPW_OK;
    case LEDGER_TRANSFER:
        leases_renew_all(l, a);
        if (event->is_result)
            a->standing.productive_at = l->now;
        return SPW_OK;
    case LEDGER_HAND_BACK:
        moves_take_back(l, a, event->lease);
        return SPW_OK;
    case LEDGER_FAIL: {
        job *j = lease_find(l, a, event->lease);
        if (j)
            lease_lose(l, j, LEDGER_CAUSE_FAILED);
        return SPW_OK;
    }
    case LEDGER_RESULT:
        *verdict = lease_judge_result(l, a, event);
        return SPW_OK;
    default:
        return FAIL(err, SPW_INVALID, "unknown kind of event");
    }
}

static spw_status handle(ledger *l, const ledger_event *event, ledger_verdict *verdict,
                         spw_error *err) {
    switch (event->kind) {
    case LEDGER_TICK:
        return SPW_OK;
    case LEDGER_VERSION:
        return commit_version(l, event, err);
    case LEDGER_OPEN:
        return batches_open_epoch(l, event, err);
    case LEDGER_SUBMIT:
        return batches_submit(l, event, err);
    case LEDGER_RELEASE:
        return batches_release(l, event, err);
    case LEDGER_REFUSE:
        return batches_refuse(l, event, err);
    case LEDGER_FORGET:
        return batches_forget_job(l, event, err);
    case LEDGER_JOIN:
        return actor_join(l, event, err);
    default:
        return handle_actor_event(l, event, verdict, err);
    }
}

spw_status ledger_step(ledger *l, const ledger_event *event, int64_t now, ledger_outcome *out,
                       spw_error *err) {
    *out = (ledger_outcome){0};
    if (l->out_of_memory)
        return FAIL_MEMORY(err);
    l->now = later(l->now, now);
    l->action_count = 0;
    /* Expire leases first, so that whether one is live never depends on when ticks arrive. */
    leases_expire(l);
    spw_status status = handle(l, event, &out->verdict, err);
    /* Most events are progress reports, which free no slot and so need no scheduling pass. */
    if (event->kind != LEDGER_TICK && event->kind != LEDGER_PROGRESS &&
        event->kind != LEDGER_TRANSFER)
        schedule_soon(l);
    schedule_if_due(l);
    if (status == SPW_NO_MEMORY || l->out_of_memory) {
        l->out_of_memory = true;
        *out = (ledger_outcome){0};
        return FAIL_MEMORY(err);
    }
    out->actions = l->actions;
    out->count = l->action_count;
    return status;
}

int64_t ledger_deadline(const ledger *l) {
    const timer *first = timers_first(&l->expiries);
    return earlier(l->schedule_due, first ? first->at : LEDGER_NEVER);
}
