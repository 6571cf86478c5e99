/* Actors joining, leaving and reporting their versions. */
#include "ledger/state.h"

#include "checkpoint/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

void actors_forget_absent(ledger *l) {
    size_t kept = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (a->connected || actor_load(a)) {
            l->actors[kept++] = a;
        } else {
            while (a->assigned.first)
                baselines_unassign(a, a->assigned.first);
            map_remove(&l->actors_by_id, a->id);
            free(a);
        }
    }
    l->actor_count = kept;
}

spw_status actor_find_or_add(ledger *l, uint64_t id, actor **out, spw_error *err) {
    if ((*out = map_get(&l->actors_by_id, id)))
        return SPW_OK;
    if (l->actor_count == LEDGER_MAX_ACTORS)
        return FAIL(err, SPW_REFUSED, "the limit of %d actors would be passed", LEDGER_MAX_ACTORS);
    actor *a = calloc(1, sizeof *a);
    if (!a || !map_put(&l->actors_by_id, id, a)) {
        free(a);
        return FAIL_MEMORY(err);
    }
    a->id = id;
    a->staged_at = a->measured_at = l->now;
    a->report.active.version = a->report.staged = LEDGER_NO_VERSION;
    *out = l->actors[l->actor_count++] = a;
    return SPW_OK;
}

static void take_back_queued(ledger *l, actor *a) {
    while (a->queued.last)
        lease_revoke(l, a->queued.last, LEDGER_CAUSE_MOVED);
}

spw_status actor_report(ledger *l, actor *a, const ledger_event *event, spw_error *err) {
    const ledger_report *report = &event->report;
    a->round_trip_ms = event->round_trip_ms;
    if (report->active.version == a->report.staged && !actor_has(a, a->report.staged) &&
        a->report.active.version != LEDGER_NO_VERSION)
        a->activation_ms = l->now - estimate_activation_start(l, a);
    if (report->staged != a->report.staged)
        a->staged_at = l->now;
    a->report = *report;
    a->report.capacity = (uint32_t)min_u64(report->capacity, LEDGER_MAX_CAPACITY);
    const version_record *known = ledger_version(l, report->active.version);
    if (known && digest_equal(&known->weights.digest, &report->active.digest))
        return SPW_OK;
    a->report.active = (ledger_weights){.version = LEDGER_NO_VERSION};
    take_back_queued(l, a);
    /* A version too old to verify is no fault: the actor only has to catch up. */
    bool is_old = l->head != LEDGER_NO_VERSION && report->active.version < l->head;
    if (!known && (is_old || report->active.version == LEDGER_NO_VERSION))
        return SPW_OK;
    return FAIL(err, SPW_MISMATCH, "the engine's weights are not this run's version %" PRIu64,
                report->active.version);
}

static void keep_claimed(ledger *l, job_list *list) {
    for (job *j = list->last, *previous; j; j = previous) {
        previous = j->previous;
        if (j->claimed)
            lease_renew(l, j);
        else
            lease_lose(l, j, LEDGER_CAUSE_RETURNED); /* the grant never arrived */
        j->claimed = false;
    }
}

void actor_match_task(const ledger *l, actor *a) {
    a->runs_the_task = !l->run.options.task[0] || strcmp(a->task, l->run.options.task) == 0;
}

spw_status actor_join(ledger *l, const ledger_event *event, spw_error *err) {
    actor *a;
    TRY(actor_find_or_add(l, event->actor, &a, err));
    a->connected = true;
    snprintf(a->task, sizeof a->task, "%s", event->task ? event->task : "");
    actor_match_task(l, a);
    a->draining = a->silent = false;
    for (size_t i = 0; i < event->count; i++) {
        job *j = lease_find(l, a, event->leases[i]);
        if (j)
            j->claimed = true;
        else
            lease_revoke_unknown(l, a, event->leases[i]);
    }
    keep_claimed(l, &a->queued);
    keep_claimed(l, &a->running);
    return actor_report(l, a, event, err);
}

void actor_drain(ledger *l, actor *a) {
    a->draining = true;
    take_back_queued(l, a);
}

void actor_disconnect(ledger *l, actor *a) {
    a->connected = false;
    take_back_queued(l, a);
    int64_t grace = l->now + l->run.options.least_lease_ms + lease_link_allowance(a);
    for (job *j = a->running.first; j; j = j->next)
        timer_set(&l->expiries, &j->expiry, earlier(j->expiry.at, grace));
}

void actor_leave(ledger *l, actor *a) {
    a->connected = false;
    while (a->queued.last)
        lease_lose(l, a->queued.last, LEDGER_CAUSE_RETURNED);
    while (a->running.last)
        lease_lose(l, a->running.last, LEDGER_CAUSE_RETURNED);
}
