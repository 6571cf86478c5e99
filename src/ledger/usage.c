/* Estimates how much of the engines' capacity is in use, and why the rest is not. No engine tells
 * its top speed, so its capacity is taken to be the most jobs that it has lately run at once. */
#include "ledger/state.h"

#include <math.h>

#define KEPT_MOST_RUNNING 0.9 /* at each version */
#define KEPT_TIME 0.95

static void fade(recent_share *share) {
    *share = (recent_share){KEPT_TIME * share->part_ms, KEPT_TIME * share->whole_ms};
}

void usage_note_version(ledger *l) {
    for (size_t i = 0; i < l->actor_count; i++)
        l->actors[i]->most_running *= KEPT_MOST_RUNNING;
    fade(&l->usage.draining);
    fade(&l->usage.queue_empty);
}

static bool has_waiting_jobs(const ledger *l) {
    for (size_t i = 0; i < l->batch_count; i++)
        if (batch_may_run(l, l->batches[i]) && l->batches[i]->in_state[LEDGER_JOB_WAITING])
            return true;
    return false;
}

static ledger_use cause_of_room(const ledger *l, const actor *a) {
    if (!l->run.options.in_flight && actor_load(a) && actor_newest(a) > a->report.active.version)
        return LEDGER_USE_DRAINING;
    return l->usage.jobs_wait ? LEDGER_USE_WAITING : LEDGER_USE_NO_JOBS;
}

void usage_so_far(const ledger *l, double engine_ms[LEDGER_USE_COUNT]) {
    const usage *u = &l->usage;
    for (ledger_use use = 0; use < LEDGER_USE_COUNT; use++)
        engine_ms[use] = u->engine_ms[use] + u->engines[use] * (double)(l->now - u->noted_at);
}

double usage_draining_share(const ledger *l) {
    const recent_share *share = &l->usage.draining;
    return share->whole_ms > 0 ? share->part_ms / share->whole_ms : 0;
}

double usage_queue_empty_share(const ledger *l) {
    const recent_share *share = &l->usage.queue_empty;
    return share->whole_ms > 0 ? share->part_ms / share->whole_ms : 1;
}

static void add_elapsed(usage *u, double ms) {
    u->queue_empty.part_ms += u->jobs_wait ? 0 : ms;
    u->queue_empty.whole_ms += ms;
    u->draining.part_ms += ms * u->engines[LEDGER_USE_DRAINING];
    for (ledger_use use = 0; use < LEDGER_USE_COUNT; use++) {
        u->engine_ms[use] += ms * u->engines[use];
        u->draining.whole_ms += ms * u->engines[use];
    }
}

void usage_review(ledger *l) {
    usage *u = &l->usage;
    /* The clock may have run long before the ledger did. */
    add_elapsed(u, u->has_begun ? (double)(l->now - u->noted_at) : 0);
    u->has_begun = true;
    u->noted_at = l->now;
    u->jobs_wait = has_waiting_jobs(l);
    memset(u->engines, 0, sizeof u->engines);
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (!actor_is_able(a))
            continue;
        const double running = fmin(actor_load(a), a->report.capacity);
        a->most_running = fmax(a->most_running, fmax(1, running));
        u->engines[LEDGER_USE_GENERATING] += running / a->most_running;
        u->engines[cause_of_room(l, a)] += 1 - running / a->most_running;
    }
}
