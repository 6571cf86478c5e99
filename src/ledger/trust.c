/* An actor offends when the trainer refuses one of its results, or when it holds jobs and ends
 * none. It is then suspended: it gets one job now and then as a trial, and is cleared once the
 * trainer releases a batch with that job's result in it. */
#include "ledger/state.h"

/* The rest before a trial, in shortest leases. It doubles with each offence. */
#define FIRST_REST_LEASES 3
#define MOST_REST_DOUBLINGS 7
/* An actor hoards once it has ended nothing for this many times the fleet's longest job. */
#define HOARDING_DURATIONS 16
#define MOST_TAKEBACKS 4

static int64_t rest_after(const ledger *l, uint32_t offences) {
    const int64_t first = (int64_t)FIRST_REST_LEASES * l->run.options.least_lease_ms;
    return first << min_u64(offences - 1, MOST_REST_DOUBLINGS);
}

static bool is_trusted(const ledger *l, const actor *a) {
    return actor_is_able(a) && !a->silent && a->strikes < 2 && !a->standing.is_suspected &&
           (!a->behind_until || l->now < a->behind_until);
}

static void look_for_trusted_actor(ledger *l) {
    l->has_trusted_actor = false;
    for (size_t i = 0; i < l->actor_count && !l->has_trusted_actor; i++)
        l->has_trusted_actor = is_trusted(l, l->actors[i]);
}

/* Takes back all of the list, or what is beyond the actor's share. The newest jobs go first. */
static void take_back(ledger *l, const job_list *list, bool all) {
    for (job *j = list->last, *previous; j; j = previous) {
        previous = j->previous;
        if (j->takebacks < MOST_TAKEBACKS && (all || trust_room(l, j->holder, j->batch) < 0)) {
            j->takebacks++;
            lease_revoke(l, j, LEDGER_CAUSE_MOVED);
        }
    }
}

static void suspend(ledger *l, actor *a, ledger_cause cause) {
    const standing *before = &a->standing;
    const bool is_forgiven = l->now - before->offended_at > 2 * rest_after(l, UINT32_MAX);
    const uint32_t offences = (is_forgiven ? 0 : before->offences) + 1;
    a->standing = (standing){.is_suspected = true,
                             .offences = offences,
                             .first_new_lease = l->next_lease,
                             .offended_at = l->now,
                             .next_trial_at = l->now + rest_after(l, offences),
                             .productive_at = l->now};
    look_for_trusted_actor(l);
    if (!l->has_trusted_actor)
        return;
    ledger_emit(l, (ledger_action){.kind = LEDGER_SUSPEND, .cause = cause, .job.actor = a->id});
    take_back(l, &a->queued, true);
    take_back(l, &a->running, true);
}

void trust_note_grant(const ledger *l, actor *a) {
    if (a->standing.is_suspected)
        a->standing.next_trial_at = l->now + rest_after(l, a->standing.offences);
}

void trust_note_accepted(const ledger *l, actor *a, uint64_t lease) {
    standing *s = &a->standing;
    s->is_proven = true;
    s->productive_at = l->now;
    if (s->is_suspected && !s->trial_lease && lease >= s->first_new_lease)
        s->trial_lease = lease;
}

void trust_note_refused(ledger *l, const ledger_job_row *done) {
    actor *a = map_get(&l->actors_by_id, done->actor);
    if (!a)
        return;
    a->verdicts[LEDGER_REFUSED_BY_TRAINER]++;
    /* All that it made before it was suspended counts as the one offence. */
    if (done->lease >= a->standing.first_new_lease)
        suspend(l, a, LEDGER_CAUSE_REFUSED);
}

void trust_note_released(const ledger *l, const ledger_job_row *done) {
    actor *a = map_get(&l->actors_by_id, done->actor);
    if (a && a->standing.trial_lease == done->lease)
        a->standing.is_suspected = false;
}

bool trust_allows_grant(const ledger *l, const actor *a) {
    return !actor_is_suspended(l, a) || (!actor_load(a) && a->standing.next_trial_at <= l->now);
}

static int64_t count_jobs_of(const job_list *list, const batch *b) {
    int64_t count = 0;
    for (const job *j = list->first; j; j = j->next)
        count += j->batch == b;
    return count;
}

int64_t trust_room(const ledger *l, const actor *a, const batch *b) {
    if (a->standing.is_proven || l->able_actors < 2)
        return INT64_MAX;
    const int64_t share = (int64_t)((b->count + l->able_actors - 1) / l->able_actors);
    return share - count_jobs_of(&a->queued, b) - count_jobs_of(&a->running, b);
}

int64_t trust_unproductive_ms(const ledger *l, const actor *a) {
    const job *oldest = a->running.first;
    return oldest ? l->now - later(oldest->started_at, a->standing.productive_at) : 0;
}

/* Whether it has ended nothing for that long. If not, a pass is due when it will have. */
static bool has_stalled_for(ledger *l, const actor *a, int64_t ms) {
    const int64_t left = ms - trust_unproductive_ms(l, a);
    if (left > 0)
        schedule_by(l, l->now + left);
    return left <= 0;
}

static void review_running_jobs(ledger *l, actor *a, int64_t longest_ms) {
    if (!has_stalled_for(l, a, l->run.options.first_lease_ms))
        return;
    /* It may have joined first, and been given more than its share of today's fleet. */
    take_back(l, &a->queued, false);
    take_back(l, &a->running, false);
    /* If a job stalls a second actor that has ended others, it is the job that is long. */
    const bool is_doubtful = !a->standing.is_proven || a->running.count > 1 ||
                             (a->running.first && !a->running.first->takebacks);
    if (longest_ms && is_doubtful && has_stalled_for(l, a, HOARDING_DURATIONS * longest_ms))
        suspend(l, a, LEDGER_CAUSE_MOVED);
}

/* The oldest version that the next unfinished batch allows, or 0 if nobody can have it yet. */
static uint64_t needed_version(const ledger *l) {
    for (size_t i = 0; i < l->batch_count; i++) {
        const batch *b = l->batches[i];
        if (b->in_state[LEDGER_JOB_WAITING] + b->in_state[LEDGER_JOB_LEASED])
            return b->row.min_version <= l->head ? b->row.min_version : 0;
    }
    return 0;
}

/* An actor that is stuck on an old version cannot stand in for a suspended one. */
static void note_whether_behind(ledger *l, actor *a, uint64_t needed) {
    if (!actor_is_able(a) || actor_has(a, needed))
        a->behind_until = 0;
    else if (!a->behind_until)
        a->behind_until = l->now + l->run.options.first_lease_ms;
    if (a->behind_until > l->now)
        schedule_by(l, a->behind_until);
}

void trust_review(ledger *l) {
    const uint64_t needed = needed_version(l);
    bool has_idle_actor = false;
    l->able_actors = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        note_whether_behind(l, a, needed);
        l->able_actors += actor_is_able(a);
        has_idle_actor |= is_trusted(l, a) && !a->behind_until && !actor_load(a);
        if (a->standing.is_suspected && a->standing.next_trial_at > l->now)
            schedule_by(l, a->standing.next_trial_at);
    }
    look_for_trusted_actor(l);
    /* Restarting a job can only help if there is an actor with nothing to do. */
    const int64_t longest_ms = has_idle_actor ? estimate_longest_ms(l) : 0;
    for (size_t i = 0; has_idle_actor && i < l->actor_count; i++)
        if (l->actors[i]->connected && l->actors[i]->running.count)
            review_running_jobs(l, l->actors[i], longest_ms);
}
