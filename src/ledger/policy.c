/* The default policy. The trainer needs the batches in order, and each only when its last job has
 * ended. So a pass takes them in order, finds the earliest time by which the fleet can finish a
 * batch's waiting jobs, and grants what fits before then. Nothing is reserved: the next pass plans
 * afresh. The batches before a batch are its slack, which plan_for() spends. */
#include "ledger/state.h"

#include <math.h>
#include <stdlib.h>

#define SEARCH_ROUNDS 24
/* See plan_for(). Draining is costly once it idles this share of the engines. */
#define COSTLY_DRAINING 0.14
#define IN_FLIGHT_LOAD 0.33
#define LEAST_QUEUE_EMPTY 0.15
/* What part of a running job's load goes away as its samples end. */
#define SHED_LOAD 0.7

typedef struct {
    batch *batch;
    size_t count;     /* entries of the ledger's `forecasts` in use */
    bool has_trusted; /* some actor without faults could run its jobs */
    /* Loads, in the time that an actor needs for them. */
    double least_ms, most_ms;
} plan;

static bool may_get_more(const ledger *l, const actor *a, const batch *b) {
    return schedule_counts_on(l, a) && trust_room(l, a, b) > 0;
}

/* A failed job is retried on an actor without faults, so a drop is the job's own fault. */
static job *next_job(const plan *p, const actor *a) {
    const job_list *queue = &p->batch->queue;
    if (!actor_has_faults(a))
        return queue->first;
    return queue->last && queue->last->row.attempts && p->has_trusted ? NULL : queue->last;
}

/* An earlier batch must not wait for some other actor while this one fills up with a later. */
static job *oldest_job(const ledger *l, const plan *p, const forecast *f) {
    const actor *a = f->actor;
    for (size_t i = 0; f->first_ms == 0 && !actor_has_faults(a) && l->batches[i] != p->batch; i++) {
        const batch *b = l->batches[i];
        if (b->queue.first && actor_has(a, b->row.min_version) && trust_room(l, a, b) > 0)
            return b->queue.first;
    }
    return next_job(p, a);
}

static double jobs_by(const forecast *f, double ms) {
    return ms > f->base_ms && ms >= f->first_ms ? floor((ms - f->base_ms) / f->job_ms) : 0;
}

/* Bisects for the finish time: the fleet can finish the waiting jobs by `*high`, not by `*low`. */
static void find_end(const ledger *l, const plan *p, double *low, double *high) {
    double jobs = p->batch->queue.count;
    *low = 0;
    *high = INFINITY;
    for (size_t i = 0; i < p->count; i++)
        *high = fmin(*high, l->forecasts[i].first_ms + l->forecasts[i].base_ms +
                                (jobs + 1) * l->forecasts[i].job_ms);
    for (int round = 0; round < SEARCH_ROUNDS; round++) {
        double middle = (*low + *high) / 2, ended = 0;
        for (size_t i = 0; i < p->count; i++)
            ended += jobs_by(&l->forecasts[i], middle);
        *(ended >= jobs ? high : low) = middle;
    }
    /* Or rounding could put a job that ends exactly then just beyond it. */
    *high *= 1 + 1e-9;
}

static double room_beside_older_jobs(const plan *p, const forecast *f) {
    const job *oldest = f->actor->running.first;
    if (!oldest || oldest->batch->is_single || oldest->row.batch >= p->batch->row.number)
        return INFINITY;
    const double load = (1 - SHED_LOAD) * actor_load(f->actor) + SHED_LOAD * f->base_ms / f->job_ms;
    return fmax(0, ceil(p->most_ms / f->job_ms - load));
}

/* Grants the jobs that would finish by `end`. */
static void grant_until(ledger *l, const plan *p, double end) {
    for (size_t i = 0; i < p->count && p->batch->queue.count; i++) {
        forecast *f = &l->forecasts[i];
        actor *a = f->actor;
        if (!actor_has(a, p->batch->row.min_version))
            continue;
        /* An actor left out as slow gets a job now and then, in case it has recovered. */
        double share = fmax(jobs_by(f, end), estimate_is_stale(l, a));
        uint32_t most = actor_slots(l, a) + (share > actor_slots(l, a) ? actor_spare_grants(a) : 0);
        share = fmin(share, room_beside_older_jobs(p, f));
        share = fmin(share, (double)trust_room(l, a, p->batch));
        job *j;
        for (uint32_t n = 0; n < share && actor_load(a) < most && (j = oldest_job(l, p, f)); n++) {
            lease_grant(l, j, a);
            f->base_ms += f->job_ms;
        }
        /* This plan may have counted on it for more, so the next comes at once. */
        if (share > 0 && !may_get_more(l, a, p->batch) && p->batch->queue.count)
            schedule_by(l, l->now + 1);
    }
}

/* With more batches open, a batch can take longer without making the trainer wait.
 *
 * An actor that drains idles behind its longest rollouts once for each load. So, as far as that is
 * costly, it takes as large a load as it can end while the earlier batches are used.
 *
 * One that activates in flight need never idle, but a full engine shares its speed, and newer jobs
 * would delay the rollouts that the trainer needs first. So it holds a fraction of its share of the
 * other batches, and gets the rest as jobs end. If the queue then seldom empties, it is this
 * limit that sets the pace and not the lag, so the limit rises. */
static void plan_for(const ledger *l, plan *p, double jobs_per_ms) {
    double earlier_jobs = 0, other_jobs = 0;
    for (size_t i = 0; i < l->batch_count; i++) {
        const batch *b = l->batches[i];
        if (b != p->batch && !b->is_single && batch_may_run(l, b)) {
            other_jobs += (double)b->count;
            earlier_jobs += b->row.number < p->batch->row.number ? (double)b->count : 0;
        }
    }
    const double crowded =
        crowding_level(&l->crowding) * fmin(1, usage_queue_empty_share(l) / LEAST_QUEUE_EMPTY);
    if (!l->run.options.in_flight)
        p->least_ms =
            fmin(1, usage_draining_share(l) / COSTLY_DRAINING) * earlier_jobs / jobs_per_ms;
    else if (crowded > 0)
        p->most_ms = IN_FLIGHT_LOAD / crowded * other_jobs / jobs_per_ms;
}

static int compare_backlogs(const void *left, const void *right) {
    const forecast *a = left, *b = right;
    if (a->base_ms == b->base_ms)
        return a->actor->id < b->actor->id ? -1 : 1;
    return a->base_ms < b->base_ms ? -1 : 1;
}

static void schedule_batch(ledger *l, batch *b, pace fleet) {
    plan p = {.batch = b, .most_ms = INFINITY};
    bool has_room = false;
    for (size_t i = 0; i < l->actor_count; i++) {
        const actor *a = l->actors[i];
        if (schedule_counts_on(l, a) && actor_has(a, b->row.min_version)) {
            has_room |= actor_load(a) < actor_slots(l, a) + actor_spare_grants(a);
            p.has_trusted |= !actor_has_faults(a);
        }
    }
    if (has_room && b->is_single)
        conversations_send_home(l, b, fleet);
    if (!has_room || !b->queue.count)
        return;
    double jobs_per_ms = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (may_get_more(l, a, b) && next_job(&p, a)) {
            l->forecasts[p.count] = estimate_forecast(l, a, b->row.min_version, fleet);
            jobs_per_ms += 1 / l->forecasts[p.count++].job_ms;
        }
    }
    if (!p.count)
        return;
    if (!b->is_single)
        plan_for(l, &p, jobs_per_ms);
    double low, high;
    find_end(l, &p, &low, &high);
    if (p.least_ms > high) {
        qsort(l->forecasts, p.count, sizeof *l->forecasts, compare_backlogs);
        grant_until(l, &p, p.least_ms);
    }
    /* Two rounds, or the first of several equal actors would each take one job too many. */
    grant_until(l, &p, low);
    grant_until(l, &p, high);
    if (b->queue.count)
        schedule_by(l, l->now + REPLAN_MS);
}

void policy_schedule(ledger *l) {
    const pace fleet = estimate_fleet(l);
    for (size_t i = 0; i < l->batch_count; i++)
        if (l->batches[i]->queue.count && batch_may_run(l, l->batches[i]))
            schedule_batch(l, l->batches[i], fleet);
    moves_recall_late_jobs(l, fleet);
}
