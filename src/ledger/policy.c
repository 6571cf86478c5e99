/* The default policy. A batch is done only when its last job is, so each pass forecasts when every
 * actor would finish more jobs, finds the earliest time by which the fleet can finish all waiting
 * jobs, and grants what fits before then. Nothing is reserved: the next pass plans afresh. */
#include "ledger/state.h"

#include <math.h>

#define SEARCH_ROUNDS 24
/* An actor that runs two batches is limited to this fraction of its share of one batch, but may
 * always hold LEAST_OVERLAP jobs. */
#define OVERLAP_SHARE 0.4
#define LEAST_OVERLAP 3
#define TOLERATED_LATENESS 2

typedef struct {
    batch *batch;
    size_t count;        /* entries of the ledger's `forecasts` in use */
    bool has_trusted;    /* some actor without faults could run its jobs */
    double overlap_work; /* see overlap_room() */
} plan;

static bool may_get_more(const ledger *l, const actor *a, const batch *b) {
    return schedule_counts_on(l, a) && trust_room(l, a, b) > 0;
}

static bool is_ready_for(const ledger *l, const actor *a, const batch *b) {
    return schedule_counts_on(l, a) && actor_has(a, b->row.min_version);
}

/* A failed job is retried on an actor without faults, so a drop is the job's own fault. */
static job *next_job(const plan *p, const actor *a) {
    const job_list *queue = &p->batch->queue;
    if (!actor_has_faults(a))
        return queue->first;
    return queue->last && queue->last->row.attempts && p->has_trusted ? NULL : queue->last;
}

/* Grants beyond the actor's slots, so that its engine need not wait a round trip for a job. */
static uint32_t spare_grants(const actor *a) {
    return actor_has_faults(a) ? 0 : 1 + a->report.capacity / 8;
}

static double jobs_by(const forecast *f, double ms) {
    return ms > f->base_ms ? floor((ms - f->base_ms) / f->job_ms) : 0;
}

/* Bisects for the finish time: the fleet can finish the waiting jobs by `*high`, not by `*low`. */
static void find_end(const ledger *l, const plan *p, double *low, double *high) {
    double jobs = p->batch->queue.count;
    *low = 0;
    *high = INFINITY;
    for (size_t i = 0; i < p->count; i++)
        *high = fmin(*high, l->forecasts[i].base_ms + (jobs + 1) * l->forecasts[i].job_ms);
    for (int round = 0; round < SEARCH_ROUNDS; round++) {
        double middle = (*low + *high) / 2, ended = 0;
        for (size_t i = 0; i < p->count; i++)
            ended += jobs_by(&l->forecasts[i], middle);
        *(ended >= jobs ? high : low) = middle;
    }
}

/* Limits the jobs that an actor still running an older batch may take. Its engine shares its speed,
 * so more would delay the batch that the trainer needs, and both would end together. */
static double overlap_room(const plan *p, const forecast *f) {
    const actor *a = f->actor;
    if (p->overlap_work == 0 || !a->running.first ||
        a->running.first->row.batch >= p->batch->row.number)
        return INFINITY;
    return ceil(fmax(LEAST_OVERLAP, p->overlap_work / f->job_ms)) - actor_load(a);
}

/* Grants the jobs that would finish by `end`, to actors that could also run the batch `also`. */
static void grant_until(ledger *l, const plan *p, double end, const batch *also) {
    for (size_t i = 0; i < p->count; i++) {
        forecast *f = &l->forecasts[i];
        actor *a = f->actor;
        if (!actor_has(a, p->batch->row.min_version) || !actor_has(a, also->row.min_version))
            continue;
        /* An actor left out as slow gets a job now and then, in case it has recovered. */
        double share = fmax(jobs_by(f, end), estimate_is_stale(l, a));
        uint32_t most = actor_slots(l, a) + (share > actor_slots(l, a) ? spare_grants(a) : 0);
        share = fmax(0, fmin(share, overlap_room(p, f)));
        share = fmin(share, (double)trust_room(l, a, p->batch));
        job *j;
        for (uint32_t n = 0; n < share && actor_load(a) < most && (j = next_job(p, a)); n++) {
            lease_grant(l, j, a);
            f->base_ms += f->job_ms;
        }
        /* This plan may have counted on it for more, so the next comes at once. */
        if (share > 0 && !may_get_more(l, a, p->batch) && p->batch->queue.count)
            schedule_by(l, l->now + 1);
    }
}

static void schedule_batch(ledger *l, batch *b, pace fleet, bool overlaps, const batch *newer) {
    plan p = {.batch = b};
    bool has_room = false;
    for (size_t i = 0; i < l->actor_count; i++) {
        const actor *a = l->actors[i];
        if (is_ready_for(l, a, b)) {
            has_room |= actor_load(a) < actor_slots(l, a) + spare_grants(a);
            p.has_trusted |= !actor_has_faults(a);
        }
    }
    if (!has_room)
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
    if (overlaps)
        p.overlap_work = OVERLAP_SHARE * (double)b->count / jobs_per_ms;
    double low, high;
    find_end(l, &p, &low, &high);
    /* Two rounds, or the first of several equal actors would each take one job too many. */
    grant_until(l, &p, low, b);
    grant_until(l, &p, high, b);
    /* An actor skipped here would fill up with the newer batch, so let it finish this one late. */
    if (newer)
        grant_until(l, &p, TOLERATED_LATENESS * high, newer);
    if (b->queue.count)
        schedule_by(l, l->now + REPLAN_MS);
}

static bool is_open(const ledger *l, const batch *b) {
    return l->head != LEDGER_NO_VERSION && b->row.min_version <= l->head &&
           (b->queue.count || b->in_state[LEDGER_JOB_LEASED]);
}

/* The first open batch from that position on that has jobs waiting, or the count of batches. */
static size_t next_waiting(const ledger *l, size_t from) {
    while (from < l->batch_count &&
           !(is_open(l, l->batches[from]) && l->batches[from]->queue.count))
        from++;
    return from;
}

void policy_schedule(ledger *l) {
    pace fleet = estimate_fleet(l);
    size_t open = 0;
    for (size_t i = 0; i < l->batch_count; i++)
        open += is_open(l, l->batches[i]);
    /* With more than two batches open the lag gives enough slack, so overlap is not limited. */
    for (size_t i = next_waiting(l, 0), next; i < l->batch_count; i = next) {
        next = next_waiting(l, i + 1);
        schedule_batch(l, l->batches[i], fleet, open == 2,
                       next < l->batch_count ? l->batches[next] : NULL);
    }
    moves_recall_late_jobs(l, fleet);
}
