/* What the past says about speeds and durations. */
#include "ledger/state.h"

#include <stdlib.h>

#define KEPT_SHARE 0.8
#define DURATIONS_PER_MEDIAN 8

void estimate_advance(const ledger *l, actor *a) {
    if (a->running.count)
        a->busy_ms += (double)(l->now - a->measured_at);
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

void estimate_result(ledger *l, const job *j, uint64_t tokens) {
    actor *a = j->holder;
    if (!j->started)
        return;
    add_duration(l, l->now - j->started_at);
    estimate_advance(l, a);
    a->busy_tokens = KEPT_SHARE * a->busy_tokens + (double)tokens;
    if (a->busy_ms > 0)
        a->rate = a->busy_tokens / a->busy_ms;
    a->busy_ms *= KEPT_SHARE;
}
