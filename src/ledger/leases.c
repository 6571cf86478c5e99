/* A lease from its grant to its end, and the rule for accepting results. */
#include "ledger/state.h"

#include "checkpoint/digest.h"

/* Ids are reserved in blocks, so that the run's row is seldom written. */
#define LEASES_PER_BLOCK 65536
#define FIRST_REST_MS 250
#define MOST_REST_DOUBLINGS 7
#define MOST_LEASE_DOUBLINGS 10
/* Enough to connect again and join, or for TCP to send a lost packet twice more. */
#define ROUND_TRIPS_A_LEASE 4

int64_t lease_length(const ledger *l) {
    const ledger_options *options = &l->run.options;
    int64_t length = l->median_ms ? later(options->least_lease_ms, MEDIANS_PER_LEASE * l->median_ms)
                                  : options->first_lease_ms;
    return earlier(length, options->deadline_ms);
}

int64_t lease_link_allowance(const actor *a) {
    return ROUND_TRIPS_A_LEASE * a->round_trip_ms;
}

/* A proxy can hide a slow link. Each move doubles the time to start, so every job starts. */
static int64_t length_for(const ledger *l, const job *j, const actor *a) {
    const int64_t length = lease_length(l) + lease_link_allowance(a);
    return j->started ? length : length << min_u64(j->moves, MOST_LEASE_DOUBLINGS);
}

job *lease_find(const ledger *l, const actor *a, uint64_t lease) {
    job *j = map_get(&l->jobs_by_lease, lease);
    return j && j->holder == a ? j : NULL;
}

static bool was_accepted(const ledger *l, const actor *a, uint64_t lease) {
    const job *j = map_get(&l->jobs_by_lease, lease);
    if (j)
        return j->row.state == LEDGER_JOB_DONE && j->row.actor == a->id;
    return map_get(&l->repeats, lease) != NULL;
}

void lease_attach(ledger *l, job *j, actor *a, int64_t until) {
    j->holder = a;
    j->granted_at = l->now;
    j->tokens = 0;
    jobs_insert(&a->queued, j, NULL);
    l->out_of_memory |= !timer_set(&l->expiries, &j->expiry, until);
}

static void detach(ledger *l, job *j) {
    estimate_advance(l, j->holder);
    j->holder->started_at_sum -= j->started ? (double)j->started_at : 0;
    jobs_remove(j->started ? &j->holder->running : &j->holder->queued, j);
    timer_cancel(&l->expiries, &j->expiry);
    j->holder = NULL;
    j->started = j->recalled = false;
}

void lease_grant(ledger *l, job *j, actor *a) {
    if (l->next_lease >= l->run.lease_ceiling) {
        l->run.lease_ceiling = l->next_lease + LEASES_PER_BLOCK;
        ledger_emit(l, (ledger_action){.kind = LEDGER_SAVE_RUN, .run = l->run});
    }
    jobs_remove(&j->batch->queue, j);
    job_enter(j, LEDGER_JOB_LEASED);
    j->row.lease = l->next_lease++;
    j->row.actor = a->id;
    l->out_of_memory |= !map_put(&l->jobs_by_lease, j->row.lease, j);
    lease_attach(l, j, a, l->now + length_for(l, j, a));
    trust_note_grant(l, a);
    conversations_note_grant(l, j);
    ledger_emit_job(l, LEDGER_SAVE_JOB, j);
    ledger_emit_job(l, LEDGER_GRANT, j);
}

void lease_start(ledger *l, job *j) {
    estimate_advance(l, j->holder);
    jobs_remove(&j->holder->queued, j);
    jobs_insert(&j->holder->running, j, NULL);
    j->started = true;
    j->started_at = l->now;
    j->engine_ms_at_start = j->holder->engine_ms;
    j->holder->started_at_sum += (double)l->now;
    j->holder->running_at_last_start = j->holder->running.count;
}

static int64_t hard_deadline(const ledger *l, const job *j) {
    return j->started ? j->started_at + l->run.options.deadline_ms : LEDGER_NEVER;
}

void lease_renew(ledger *l, job *j) {
    timer_set(&l->expiries, &j->expiry,
              earlier(l->now + length_for(l, j, j->holder), hard_deadline(l, j)));
}

void leases_renew_all(ledger *l, actor *a) {
    for (job *j = a->queued.first; j; j = j->next)
        lease_renew(l, j);
    for (job *j = a->running.first; j; j = j->next)
        lease_renew(l, j);
}

static void revoke_by_id(ledger *l, const actor *a, uint64_t lease) {
    ledger_emit(l, (ledger_action){.kind = LEDGER_REVOKE,
                                   .cause = LEDGER_CAUSE_EXPIRED,
                                   .job = {.lease = lease, .actor = a->id}});
}

void lease_revoke_unknown(ledger *l, const actor *a, uint64_t lease) {
    if (!was_accepted(l, a, lease))
        revoke_by_id(l, a, lease);
}

void lease_progress(ledger *l, actor *a, const ledger_event *event) {
    job *j = lease_find(l, a, event->lease);
    if (!j) {
        revoke_by_id(l, a, event->lease);
        return;
    }
    if (!j->started)
        lease_start(l, j);
    j->tokens = max_u64(j->tokens, event->tokens);
    lease_renew(l, j);
}

static void finish(ledger *l, job *j, ledger_job_state state) {
    const batch *b = j->batch;
    job_enter(j, state);
    ledger_emit_job(l, LEDGER_SAVE_JOB, j);
    if (b->in_state[LEDGER_JOB_DONE] + b->in_state[LEDGER_JOB_DROPPED] == b->count)
        ledger_emit(l, (ledger_action){.kind = LEDGER_FINISHED, .batch = b->row});
}

/* Rests an actor that keeps failing, for twice as long each time. A broken engine fails jobs far
 * faster than a working one finishes them, and would use up every job's attempts. */
static void strike(const ledger *l, actor *a) {
    if (a->strikes++)
        a->resting_until =
            l->now + ((int64_t)FIRST_REST_MS << min_u64(a->strikes - 2, MOST_REST_DOUBLINGS));
}

static void end_without_result(ledger *l, job *j, ledger_cause cause) {
    l->lost_leases[cause]++;
    l->wasted_tokens += j->tokens;
    if (j->holder)
        detach(l, j);
    map_remove(&l->jobs_by_lease, j->row.lease);
    j->row.lease = j->row.actor = 0;
}

static void retry_or_drop(ledger *l, job *j, ledger_cause cause) {
    if (cause <= LEDGER_CAUSE_REFUSED) {
        j->row.attempts++;
        j->row.cause = cause;
    }
    end_without_result(l, j, cause);
    if (j->row.attempts >= l->run.options.max_attempts) {
        finish(l, j, LEDGER_JOB_DROPPED);
        return;
    }
    job_enter(j, LEDGER_JOB_WAITING);
    jobs_insert(&j->batch->queue, j, j->row.attempts ? j->batch->queue.first : NULL);
    ledger_emit_job(l, LEDGER_SAVE_JOB, j);
}

void lease_lose(ledger *l, job *j, ledger_cause cause) {
    if (cause <= LEDGER_CAUSE_REFUSED)
        strike(l, j->holder);
    retry_or_drop(l, j, cause);
}

void lease_refuse_result(ledger *l, job *j) {
    const ledger_job_row done = j->row;
    l->verdicts[LEDGER_REFUSED_BY_TRAINER]++;
    retry_or_drop(l, j, LEDGER_CAUSE_REFUSED);
    trust_note_refused(l, &done);
}

static void tell_holder(ledger *l, const job *j, ledger_cause cause) {
    ledger_emit(l,
                (ledger_action){
                    .kind = LEDGER_REVOKE, .cause = cause, .batch = j->batch->row, .job = j->row});
}

void lease_revoke(ledger *l, job *j, ledger_cause cause) {
    tell_holder(l, j, cause);
    lease_lose(l, j, cause);
}

void leases_expire(ledger *l) {
    for (timer *first; (first = timers_first(&l->expiries)) && first->at <= l->now;) {
        job *j = (job *)first;
        if (first->at >= hard_deadline(l, j)) {
            lease_revoke(l, j, LEDGER_CAUSE_DEADLINE);
        } else {
            j->holder->silent = true;
            if (!j->started) {
                strike(l, j->holder);
                j->moves += j->moves < UINT8_MAX;
            }
            lease_revoke(l, j, j->started ? LEDGER_CAUSE_EXPIRED : LEDGER_CAUSE_MOVED);
        }
        schedule_soon(l);
    }
}

static ledger_verdict check_versions(const ledger *l, const job *j, const ledger_event *event) {
    if (!event->count)
        return LEDGER_UNKNOWN_VERSION;
    for (size_t i = 0; i < event->count; i++) {
        const ledger_weights *used = &event->used[i];
        const version_record *known = ledger_version(l, used->version);
        if (used->version < j->batch->row.min_version)
            return LEDGER_STALE_VERSION;
        if (!known)
            return LEDGER_UNKNOWN_VERSION;
        if (!digest_equal(&known->weights.digest, &used->digest))
            return LEDGER_WRONG_DIGEST;
        if (used->version != event->used[0].version && !l->run.options.in_flight)
            return LEDGER_MIXED_VERSIONS;
    }
    return LEDGER_ACCEPTED;
}

ledger_verdict lease_judge_result(ledger *l, actor *a, const ledger_event *event) {
    job *j = lease_find(l, a, event->lease);
    ledger_verdict verdict = j                                  ? check_versions(l, j, event)
                             : was_accepted(l, a, event->lease) ? LEDGER_REPEATED
                                                                : LEDGER_NO_LEASE;
    l->verdicts[verdict]++;
    a->verdicts[verdict]++;
    if (j && verdict == LEDGER_ACCEPTED) {
        l->accepted_tokens += event->tokens;
        a->strikes = 0;
        a->resting_until = 0;
        j->tokens = event->tokens;
        trust_note_accepted(l, a, event->lease);
        estimate_result(l, j, event->tokens);
        detach(l, j);
        finish(l, j, LEDGER_JOB_DONE);
    } else if (j) {
        j->tokens = event->tokens;
        lease_lose(l, j, LEDGER_CAUSE_REFUSED);
    }
    return verdict;
}

static void remember_accepted(ledger *l, uint64_t lease) {
    size_t slot = l->repeat_count % LEDGER_KEPT_REPEATS;
    if (l->repeat_count >= LEDGER_KEPT_REPEATS) {
        map_remove(&l->repeats, l->repeat_ring[slot]);
    } else if (!ARRAY_RESERVE(l->repeat_ring, l->repeat_capacity, slot)) {
        l->out_of_memory = true;
        return;
    }
    l->repeat_count++;
    l->repeat_ring[slot] = lease;
    l->out_of_memory |= !map_put(&l->repeats, lease, l);
}

void lease_forget(ledger *l, job *j) {
    if (j->assignee) {
        baselines_unassign(j->assignee, j);
    } else if (j->holder) {
        tell_holder(l, j, LEDGER_CAUSE_DISCARDED);
        end_without_result(l, j, LEDGER_CAUSE_DISCARDED);
    } else if (j->row.state == LEDGER_JOB_DONE) {
        trust_note_released(l, &j->row);
        map_remove(&l->jobs_by_lease, j->row.lease);
        remember_accepted(l, j->row.lease);
    }
}
