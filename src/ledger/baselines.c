/* The policies that the default is measured against. Each assigns jobs to actors ahead of time,
 * and an assigned job is granted once its actor has the version and room. */
#include "ledger/state.h"

#include <math.h>

/* The paper gives no value for its decay. */
#define PAPER_ALPHA 0.8
#define MOST_EXCLUSIONS 32

static void assign(job *j, actor *a) {
    jobs_remove(&j->batch->queue, j);
    job *before = NULL;
    for (job *k = a->assigned.last; k && k->row.batch > j->row.batch; k = k->previous)
        before = k;
    jobs_insert(&a->assigned, j, before);
    j->assignee = a;
}

void baselines_unassign(actor *a, job *j) {
    jobs_remove(&a->assigned, j);
    jobs_insert(&j->batch->queue, j, NULL);
    j->assignee = NULL;
}

static uint32_t in_flight(const actor *a) {
    return actor_load(a) + a->assigned.count;
}

/* The paper's policy admits actors that have the batch's version, or the one before it. */
static bool is_eligible(const ledger *l, const actor *a, const batch *b) {
    return schedule_counts_on(l, a) && (l->run.options.policy == LEDGER_POLICY_EVEN ||
                                        actor_newest(a) + 1 >= b->row.min_version);
}

static double mean_tau(const ledger *l) {
    double sum = 0, measured = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        sum += actor_rate(l->actors[i]);
        measured += actor_rate(l->actors[i]) > 0;
    }
    return measured > 0 ? sum / measured : 1;
}

static double weight_of(const ledger *l, const actor *a, double unmeasured) {
    if (l->run.options.policy == LEDGER_POLICY_EVEN)
        return 1;
    double tau = actor_rate(a) > 0 ? actor_rate(a) : unmeasured;
    return a->exclusions ? tau * pow(PAPER_ALPHA, a->exclusions) : tau;
}

static void split_by_weight(ledger *l, batch *b, double unmeasured) {
    double total = 0, jobs = b->queue.count;
    for (size_t i = 0; i < l->actor_count; i++)
        if (is_eligible(l, l->actors[i], b))
            total += weight_of(l, l->actors[i], unmeasured);
    if (total == 0)
        return;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (is_eligible(l, a, b)) {
            uint32_t share = (uint32_t)(jobs * weight_of(l, a, unmeasured) / total);
            for (; share && b->queue.first; share--)
                assign(b->queue.first, a);
        } else if (!b->was_split) {
            a->exclusions += a->exclusions < MOST_EXCLUSIONS;
        }
    }
    b->was_split = true;
}

static void assign_to_least_loaded(ledger *l, batch *b, double unmeasured) {
    bool needs_room = l->run.options.policy == LEDGER_POLICY_PAPER_CODE;
    while (b->queue.first) {
        actor *best = NULL;
        double least = 0;
        for (size_t i = 0; i < l->actor_count; i++) {
            actor *a = l->actors[i];
            if (!is_eligible(l, a, b) || (needs_room && in_flight(a) >= actor_slots(l, a)))
                continue;
            double load = (in_flight(a) + 1) / weight_of(l, a, unmeasured);
            if (!best || load < least) {
                best = a;
                least = load;
            }
        }
        if (!best)
            return;
        assign(b->queue.first, best);
    }
}

static void grant_assigned(ledger *l, actor *a) {
    for (job *j; (j = a->assigned.first) && actor_load(a) < actor_slots(l, a) &&
                 actor_has(a, j->batch->row.min_version);) {
        baselines_unassign(a, j);
        lease_grant(l, j, a);
    }
}

/* Detects an actor that has stopped fetching versions, which would hold its jobs for ever. */
static bool is_stuck(ledger *l, const actor *a) {
    const job *next = a->assigned.first;
    if (!next || actor_load(a) || actor_has(a, next->batch->row.min_version))
        return false;
    const version_record *needed = ledger_version(l, next->batch->row.min_version);
    int64_t since = later(a->staged_at, a->measured_at);
    int64_t until = later(since, needed ? needed->committed_at : since) + lease_length(l);
    if (until > l->now)
        schedule_by(l, until);
    return until <= l->now;
}

void baselines_schedule(ledger *l) {
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        a->silent |= is_stuck(l, a);
        while (a->assigned.first && !schedule_counts_on(l, a))
            baselines_unassign(a, a->assigned.first);
    }
    double unmeasured = mean_tau(l);
    for (size_t i = 0; i < l->batch_count; i++) {
        batch *b = l->batches[i];
        if (!b->queue.count || !batch_may_run(l, b))
            continue;
        if (l->run.options.policy != LEDGER_POLICY_PAPER_CODE)
            split_by_weight(l, b, unmeasured);
        /* For the policies that split a batch, this assigns the jobs left by rounding down. */
        assign_to_least_loaded(l, b, unmeasured);
    }
    for (size_t i = 0; i < l->actor_count; i++) {
        grant_assigned(l, l->actors[i]);
        if (is_stuck(l, l->actors[i]))
            schedule_by(l, l->now + 1);
    }
}
