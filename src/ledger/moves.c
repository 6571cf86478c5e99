/* A job that has not started goes to an actor that would finish it sooner. The hub cannot see a
 * start that is still crossing the link, so it recalls the job, and moves it only once its holder
 * has handed it back. Started jobs stay: restarting the slow ones would favour short rollouts. */
#include "ledger/state.h"

#include <stdlib.h>

/* How long a job may wait in its holder's queue, beyond the round trip. */
#define UNSTARTED_MS 2000
#define MOST_MOVES 3

static bool has_free_slot(const ledger *l, const actor *a) {
    return schedule_counts_on(l, a) && !actor_has_faults(a) && actor_load(a) < actor_slots(l, a);
}

static int compare_next_ends(const void *left, const void *right) {
    const forecast *a = left, *b = right;
    double gap = (a->base_ms + a->job_ms) - (b->base_ms + b->job_ms);
    if (gap == 0)
        return a->actor->id < b->actor->id ? -1 : 1;
    return gap < 0 ? -1 : 1;
}

/* Puts the actors that could start a job now in `forecasts`, the quickest first. */
static size_t find_takers(ledger *l, pace fleet) {
    size_t count = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (has_free_slot(l, a) && !a->queued.count && a->awaits_job_until <= l->now)
            l->forecasts[count++] = estimate_forecast(l, a, 0, fleet);
    }
    qsort(l->forecasts, count, sizeof *l->forecasts, compare_next_ends);
    return count;
}

static bool can_take(const ledger *l, const actor *a, const job *j) {
    return a != j->holder && actor_has(a, j->batch->row.min_version) &&
           trust_room(l, a, j->batch) > 0;
}

static int64_t late_at(const job *j) {
    return j->granted_at + j->holder->round_trip_ms + UNSTARTED_MS;
}

/* The first job from `j` on that may yet be recalled. */
static job *next_movable(job *j) {
    while (j && (j->recalled || j->moves >= MOST_MOVES))
        j = j->next;
    return j;
}

static void recall(ledger *l, job *j, actor *taker) {
    j->recalled = true;
    j->taker = taker->id;
    taker->awaits_job_until = l->now + j->holder->round_trip_ms + UNSTARTED_MS;
    ledger_emit_job(l, LEDGER_RECALL, j);
}

void moves_recall_late_jobs(ledger *l, pace fleet) {
    size_t takers = SIZE_MAX, used = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        job *j = next_movable(a->queued.first);
        for (; j && late_at(j) <= l->now; j = next_movable(j)) {
            if (takers == SIZE_MAX)
                takers = find_takers(l, fleet);
            size_t at = used;
            while (at < takers && !can_take(l, l->forecasts[at].actor, j))
                at++;
            if (at == takers)
                break;
            const forecast taker = l->forecasts[at];
            const double waited = (double)(l->now - j->granted_at);
            const double moving = (double)(a->round_trip_ms + taker.actor->round_trip_ms) / 2;
            if (moving + taker.base_ms + taker.job_ms >=
                estimate_forecast(l, a, 0, fleet).base_ms + waited)
                break;
            l->forecasts[at] = l->forecasts[used++];
            recall(l, j, taker.actor);
        }
        if (j)
            schedule_by(l, later(l->now + REPLAN_MS, late_at(j)));
    }
}

void moves_take_back(ledger *l, actor *a, uint64_t lease) {
    job *j = lease_find(l, a, lease);
    if (!j || !j->recalled || j->started)
        return;
    actor *taker = map_get(&l->actors_by_id, j->taker);
    const bool is_taken = taker && has_free_slot(l, taker) && can_take(l, taker, j);
    j->moves++;
    lease_lose(l, j, LEDGER_CAUSE_MOVED);
    if (taker)
        taker->awaits_job_until = 0;
    if (is_taken)
        lease_grant(l, j, taker);
}
