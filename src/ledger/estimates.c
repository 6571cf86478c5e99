/* Estimates speeds and durations from past results. */
#include "ledger/state.h"

#include <math.h>
#include <stdlib.h>

#define KEPT_PER_RESULT 0.97
#define KEPT_JOB_TOKENS 0.99
#define DURATIONS_PER_MEDIAN 8
/* If an actor's pace changes by this factor, that is not noise and its history is discarded. */
#define REAL_CHANGE 2.0
/* How much one result's pace differs by chance. */
#define RESULT_NOISE 0.25

/* In mean job durations. */
#define OVERDUE_JOB 2.5
#define SLOW_JOB 1.5
#define STALE_IDLENESS 32
/* Shares of a job. */
#define DONE_PER_DURATION 0.7
#define LEAST_LEFT 0.1
/* A slow actor's share counts as small up to this many jobs. */
#define FEW_JOBS 5

void estimate_advance(const ledger *l, actor *a) {
    if (a->running.count) {
        a->recent.busy_ms += (double)(l->now - a->measured_at);
        a->engine_ms += (double)(l->now - a->measured_at) / a->running.count;
    }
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

static history added(const history *a, double weight, const history *b) {
    return (history){weight * a->results + b->results, weight * a->tokens + b->tokens,
                     weight * a->job_ms + b->job_ms, weight * a->engine_ms + b->engine_ms,
                     weight * a->busy_ms + b->busy_ms};
}

static void merge_recent_into_past(actor *a) {
    history *past = &a->past, *recent = &a->recent;
    double kept = 0;
    if (past->tokens > 0) {
        double change = (recent->job_ms / recent->tokens) / (past->job_ms / past->tokens);
        bool spans_whole_jobs = recent->busy_ms * recent->results >= recent->job_ms;
        if (!spans_whole_jobs || (change < REAL_CHANGE && change > 1 / REAL_CHANGE))
            kept = pow(KEPT_PER_RESULT, recent->results);
    }
    recent->busy_ms = fmax(1, recent->busy_ms);
    *past = added(past, kept, recent);
    *recent = (history){0};
    a->exclusions = 0;
}

void estimate_result(ledger *l, const job *j, uint64_t tokens) {
    actor *a = j->holder;
    batch *b = j->batch;
    if (!j->started)
        return;
    estimate_advance(l, a);
    /* Jobs that report no tokens are assumed to be of equal size. */
    const history result = {.results = 1,
                            .tokens = (double)max_u64(1, tokens),
                            .job_ms = (double)later(1, l->now - j->started_at),
                            .engine_ms =
                                fmax(1.0 / a->running.count, a->engine_ms - j->engine_ms_at_start)};
    add_duration(l, l->now - j->started_at);
    l->job_tokens +=
        (l->job_tokens > 0 ? 1 - KEPT_JOB_TOKENS : 1) * (result.tokens - l->job_tokens);
    b->ended = added(&b->ended, 1, &result);
    if (!b->is_single && b->in_state[LEDGER_JOB_WAITING] + b->in_state[LEDGER_JOB_LEASED] == 1)
        crowding_note_batch(&l->crowding, &b->ended);
    a->recent = added(&a->recent, 1, &result);
    /* Jobs that start together finish shortest first, so a partial round would skew the speed. */
    if (a->recent.results >= 2 * a->report.capacity || a->running.count == 1)
        merge_recent_into_past(a);
}

static history history_of(const actor *a) {
    return added(&a->past, 1, &a->recent);
}

/* The pace for a job of mean size, so that a run of short jobs is not mistaken for speed. */
static pace pace_from(const ledger *l, const history *past) {
    double jobs = past->tokens / l->job_tokens;
    return (pace){past->job_ms / jobs, past->engine_ms / jobs};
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
        const history own = history_of(l->actors[i]);
        sum = added(&sum, 1, &own);
    }
    return sum.tokens > 0 ? pace_from(l, &sum) : (pace){0};
}

/* Believes only as much of a difference as chance does not explain. Otherwise equal actors would
 * get unequal loads, and those would be measured as more difference. */
static double believed(double own, double fleet, double results) {
    const double gap = log(own / fleet), noise = RESULT_NOISE * RESULT_NOISE / results;
    return gap * gap > noise ? fleet * exp(gap - noise / gap) : fleet;
}

static pace pace_of(const ledger *l, const actor *a, pace fleet) {
    const history own = history_of(a);
    pace p = fleet;
    if (own.tokens > 0) {
        p = pace_from(l, &own);
        p = (pace){believed(p.duration_ms, fleet.duration_ms, own.results),
                   believed(p.interval_ms, fleet.interval_ms, own.results)};
    }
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

int64_t estimate_activation_start(const ledger *l, const actor *a) {
    return l->run.options.in_flight ? a->staged_at : later(a->staged_at, a->measured_at);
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
    return ms_until(l, (double)(estimate_activation_start(l, a) + a->activation_ms));
}

/* Lengths have a long tail, so a job that has run for the mean duration is not yet done. Nor do
 * more jobs than usual advance any faster than the engine works. */
static double running_jobs_left(const ledger *l, const actor *a, pace p) {
    const double count = a->running.count, ages = count * (double)l->now - a->started_at_sum;
    const double done = ages / fmax(p.duration_ms / DONE_PER_DURATION, count * p.interval_ms);
    return fmax(LEAST_LEFT * count, count - done);
}

forecast estimate_forecast(const ledger *l, actor *a, uint64_t min_version, pace fleet) {
    pace p = pace_of(l, a, fleet);
    bool is_ready = actor_has(a, min_version);
    double wait = is_ready ? 0 : ms_until_active(l, a, min_version, p);
    double backlog = a->queued.count;
    if (is_ready || l->run.options.in_flight)
        backlog += running_jobs_left(l, a, p);
    const bool is_slow = fleet.duration_ms > 0 && p.duration_ms > SLOW_JOB * fleet.duration_ms;
    /* An engine with room is no faster for having fewer jobs. So a slow actor gets none, and not a
     * few that would end late. */
    const double alone_ms = fmin(p.duration_ms, FEW_JOBS * p.interval_ms);
    return (forecast){a, wait + backlog * p.interval_ms, p.interval_ms,
                      is_slow ? wait + alone_ms : 0};
}

bool estimate_is_stale(const ledger *l, const actor *a) {
    return !actor_load(a) && a->past.tokens > 0 &&
           (double)(l->now - a->measured_at) > STALE_IDLENESS * pace_from(l, &a->past).duration_ms;
}
