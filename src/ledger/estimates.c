/* Estimates speeds and durations from past results. */
#include "ledger/state.h"

#include <math.h>
#include <stdlib.h>

#define KEPT_PER_RESULT 0.97
#define KEPT_JOB_TOKENS 0.99
#define DURATIONS_PER_MEDIAN 8
/* If an actor's pace changes by this factor, that is not noise and its history is discarded. */
#define REAL_CHANGE 2.0
/* Within this factor of the fleet's duration, only this share of an actor's difference counts. */
#define CLEAR_DIFFERENCE 1.5
#define BELIEVED_DIFFERENCE 0.25

/* OVERDUE_JOB and STALE_IDLENESS are in mean job durations. LEAST_LEFT is a share of a job. */
#define OVERDUE_JOB 2.5
#define LEAST_LEFT 0.25
#define STALE_IDLENESS 32

void estimate_advance(const ledger *l, actor *a) {
    if (a->running.count)
        a->recent.busy_ms += (double)(l->now - a->measured_at);
    a->measured_at = l->now;
}

static int compare_durations(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static void add_duration(ledger *l, int64_t duration) {
    l->durations[l->duration_count++ % RECENT_DURATIONS] = (uint32_t)duration;
    if (l->duration_count % DURATIONS_PER_MEDIAN)
        return;
    uint32_t sorted[RECENT_DURATIONS];
    size_t count = min_u64(l->duration_count, RECENT_DURATIONS);
    memcpy(sorted, l->durations, sizeof sorted);
    qsort(sorted, count, sizeof *sorted, compare_durations);
    l->median_ms = later(1, sorted[count / 2]);
}

static void merge_recent_into_past(actor *a) {
    const history *past = &a->past, *recent = &a->recent;
    double kept = 0;
    if (past->tokens > 0) {
        double change = (recent->job_ms / recent->tokens) / (past->job_ms / past->tokens);
        bool spans_whole_jobs = recent->busy_ms * a->recent_results >= recent->job_ms;
        if (!spans_whole_jobs || (change < REAL_CHANGE && change > 1 / REAL_CHANGE))
            kept = pow(KEPT_PER_RESULT, a->recent_results);
    }
    a->past = (history){kept * past->tokens + recent->tokens, kept * past->job_ms + recent->job_ms,
                        kept * past->busy_ms + fmax(1, recent->busy_ms)};
    a->recent = (history){0};
    a->recent_results = a->exclusions = 0;
}

void estimate_result(ledger *l, const job *j, uint64_t tokens) {
    actor *a = j->holder;
    if (!j->started)
        return;
    /* Jobs that report no tokens are assumed to be of equal size. */
    double size = (double)max_u64(1, tokens);
    add_duration(l, l->now - j->started_at);
    l->job_tokens =
        l->job_tokens > 0 ? KEPT_JOB_TOKENS * l->job_tokens + (1 - KEPT_JOB_TOKENS) * size : size;
    estimate_advance(l, a);
    a->recent.tokens += size;
    a->recent.job_ms += (double)later(1, l->now - j->started_at);
    /* Jobs that start together finish shortest first, so a partial round would skew the speed. */
    if (++a->recent_results >= 2 * a->report.capacity || a->running.count == 1)
        merge_recent_into_past(a);
}

/* The pace for a job of mean size, so that a run of short jobs is not mistaken for speed. */
static pace pace_from(const ledger *l, const history *past) {
    double jobs = past->tokens / l->job_tokens;
    return (pace){past->job_ms / jobs, past->busy_ms / jobs};
}

int64_t estimate_longest_ms(const ledger *l) {
    int64_t longest = 0;
    for (size_t i = 0; i < min_u64(l->duration_count, RECENT_DURATIONS); i++)
        longest = later(longest, later(1, l->durations[i]));
    return longest;
}

pace estimate_fleet(const ledger *l) {
    history sum = {0};
    for (size_t i = 0; i < l->actor_count; i++) {
        const history *past = &l->actors[i]->past;
        sum.tokens += past->tokens;
        sum.job_ms += past->job_ms;
        sum.busy_ms += past->busy_ms;
    }
    return sum.tokens > 0 ? pace_from(l, &sum) : (pace){0};
}

static pace pace_of(const ledger *l, const actor *a, pace fleet) {
    pace p = a->past.tokens > 0 ? pace_from(l, &a->past) : fleet;
    if (p.duration_ms == 0) {
        p.duration_ms = (double)lease_length(l) / MEDIANS_PER_LEASE;
        p.interval_ms = p.duration_ms / a->report.capacity;
    }
    /* A slowed actor sends no results to measure, so infer it from its oldest job's age. */
    double age = a->running.first ? (double)(l->now - a->running.first->started_at) : 0;
    double slowdown = fmax(1, age / (OVERDUE_JOB * p.duration_ms));
    return (pace){slowdown * p.duration_ms, slowdown * p.interval_ms};
}

/* An overdue event is expected after as long again, so jobs never wait for it indefinitely. */
static double ms_until(const ledger *l, double expected_at) {
    return fabs(expected_at - (double)l->now);
}

static double ms_until_staged(const ledger *l, const actor *a, uint64_t version) {
    if (actor_newest(a) >= version)
        return 0;
    const version_record *from = ledger_version(l, actor_newest(a)),
                         *to = ledger_version(l, version);
    if (!from || !to)
        return INFINITY;
    double bytes = (double)(to->bytes_so_far - from->bytes_so_far);
    double transfer_ms = a->report.bandwidth ? 1000 * bytes / (double)a->report.bandwidth : 0;
    return ms_until(l, (double)later(a->staged_at, to->committed_at) + transfer_ms);
}

static double ms_until_active(const ledger *l, const actor *a, uint64_t version, pace p) {
    double staging = ms_until_staged(l, a, version);
    bool drains = !l->run.options.in_flight;
    if (drains && a->running.last) {
        /* Guess early: jobs held back for this actor can still go to others, but not vice versa. */
        double lasts = fmin(p.duration_ms, a->running_at_last_start * p.interval_ms);
        return fmax(staging, ms_until(l, (double)a->running.last->started_at + lasts));
    }
    if (actor_newest(a) < version)
        return staging;
    return ms_until(l, (double)(drains ? later(a->staged_at, a->measured_at) : a->staged_at));
}

/* Lengths have a long tail, so a job that has run for the mean duration counts as half done. */
static double running_jobs_left(const ledger *l, const actor *a, pace p) {
    if (!a->running.count)
        return 0;
    int64_t age = l->now - (a->running.first->started_at + a->running.last->started_at) / 2;
    return a->running.count * fmax(LEAST_LEFT, 1 - (double)age / (2 * p.duration_ms));
}

/* A full engine's jobs last longer the more it is given. Reading that as slowness would flip the
 * shares every step, so a duration counts only as far as the interval between results agrees. */
static double own_duration(pace p, pace fleet) {
    if (fleet.duration_ms == 0)
        return p.duration_ms;
    double by_duration = p.duration_ms / fleet.duration_ms,
           by_interval = p.interval_ms / fleet.interval_ms;
    double agreed = fmax(fmin(by_duration, by_interval), fmin(fmax(by_duration, by_interval), 1));
    bool is_clear = agreed > CLEAR_DIFFERENCE || agreed < 1 / CLEAR_DIFFERENCE;
    return fleet.duration_ms * (is_clear ? agreed : 1 + BELIEVED_DIFFERENCE * (agreed - 1));
}

forecast estimate_forecast(const ledger *l, actor *a, uint64_t min_version, pace fleet) {
    pace p = pace_of(l, a, fleet);
    bool is_ready = actor_has(a, min_version);
    double wait = is_ready ? 0 : ms_until_active(l, a, min_version, p);
    double backlog = a->queued.count;
    if (is_ready || l->run.options.in_flight)
        backlog += running_jobs_left(l, a, p);
    /* Even a single job takes a whole duration, which keeps slow engines from getting any. */
    return (forecast){a, wait + own_duration(p, fleet) + backlog * p.interval_ms, p.interval_ms};
}

bool estimate_is_stale(const ledger *l, const actor *a) {
    return !actor_load(a) && a->past.tokens > 0 &&
           (double)(l->now - a->measured_at) > STALE_IDLENESS * pace_from(l, &a->past).duration_ms;
}
