/* The default policy. A batch is done only when its last job is, so each pass forecasts when every
 * actor would finish more jobs, finds the earliest time by which the fleet can finish all waiting
 * jobs, and grants what fits before then. Nothing is reserved: the next pass plans afresh. */
#include "ledger/state.h"

#include <math.h>
#include <stdlib.h>

#define SEARCH_ROUNDS 24
#define REPLAN_MS 500
/* A job not started after this long may be moved. It exceeds a round trip on any link. */
#define UNSTARTED_MS 2000
/* An actor that runs two batches is limited to this fraction of its share of one batch, but may
 * always hold LEAST_OVERLAP jobs. */
#define OVERLAP_SHARE 0.4
#define LEAST_OVERLAP 3
#define TOLERATED_LATENESS 2

typedef struct {
    batch *batch;
    size_t count;        /* entries of the ledger's `forecasts` in use */
    bool has_trusted;    /* some actor with no strikes could run its jobs */
    double overlap_work; /* see overlap_room() */
} plan;

static bool is_ready_for(const ledger *l, const actor *a, const batch *b) {
    return schedule_counts_on(l, a) && actor_has(a, b->row.min_version);
}

/* A failed job is retried on an actor with no strikes, so a drop is the job's own fault. */
static job *next_job(const plan *p, const actor *a) {
    const job_list *queue = &p->batch->queue;
    if (!a->strikes)
        return queue->first;
    return queue->last && queue->last->row.attempts && p->has_trusted ? NULL : queue->last;
}

/* Grants beyond the actor's slots, so that its engine need not wait a round trip for a job. */
static uint32_t spare_grants(const actor *a) {
    return a->strikes ? 0 : 1 + a->report.capacity / 8;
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
        uint32_t most = actor_slots(a) + (share > actor_slots(a) ? spare_grants(a) : 0);
        share = fmax(0, fmin(share, overlap_room(p, f)));
        job *j;
        for (uint32_t n = 0; n < share && actor_load(a) < most && (j = next_job(p, a)); n++) {
            lease_grant(l, j, a);
            f->base_ms += f->job_ms;
        }
    }
}

static void schedule_batch(ledger *l, batch *b, pace fleet, bool overlaps, const batch *newer) {
    plan p = {.batch = b};
    bool has_room = false;
    for (size_t i = 0; i < l->actor_count; i++) {
        const actor *a = l->actors[i];
        if (is_ready_for(l, a, b)) {
            has_room |= actor_load(a) < actor_slots(a) + spare_grants(a);
            p.has_trusted |= !a->strikes;
        }
    }
    if (!has_room)
        return;
    double jobs_per_ms = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (schedule_counts_on(l, a) && next_job(&p, a)) {
            l->forecasts[p.count] = estimate_forecast(l, a, b->row.min_version, fleet);
            jobs_per_ms += 1 / l->forecasts[p.count++].job_ms;
        }
    }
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

static int compare_next_ends(const void *left, const void *right) {
    const forecast *a = left, *b = right;
    double gap = (a->base_ms + a->job_ms) - (b->base_ms + b->job_ms);
    if (gap == 0)
        return a->actor->id < b->actor->id ? -1 : 1;
    return gap < 0 ? -1 : 1;
}

static size_t find_takers(ledger *l, pace fleet) {
    size_t count = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        if (schedule_counts_on(l, a) && !a->strikes && !a->queued.count &&
            actor_load(a) < actor_slots(a))
            l->forecasts[count++] = estimate_forecast(l, a, 0, fleet);
    }
    qsort(l->forecasts, count, sizeof *l->forecasts, compare_next_ends);
    return count;
}

/* Started jobs are never moved: restarting the slow ones would favour short rollouts. */
static void move_unstarted(ledger *l, pace fleet) {
    size_t takers = SIZE_MAX, used = 0;
    for (size_t i = 0; i < l->actor_count; i++) {
        actor *a = l->actors[i];
        for (job *j; (j = a->queued.first) && j->granted_at + UNSTARTED_MS <= l->now;) {
            if (takers == SIZE_MAX)
                takers = find_takers(l, fleet);
            size_t at = used;
            while (at < takers && !actor_has(l->forecasts[at].actor, j->batch->row.min_version))
                at++;
            if (at == takers)
                break;
            forecast taker = l->forecasts[at];
            double waited = (double)(l->now - j->granted_at);
            if (taker.base_ms + taker.job_ms >= estimate_forecast(l, a, 0, fleet).base_ms + waited)
                break;
            l->forecasts[at] = l->forecasts[used++];
            lease_revoke(l, j, LEDGER_CAUSE_MOVED);
            lease_grant(l, j, taker.actor);
            schedule_by(l, l->now + 1);
        }
        if (a->queued.first)
            schedule_by(l, later(l->now + REPLAN_MS, a->queued.first->granted_at + UNSTARTED_MS));
    }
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
    move_unstarted(l, fleet);
}
