#include "hub/status/usage.h"

/* Smaller shares of the trainer's time, or of the capacity, are not worth a change. */
#define WORTH_A_CHANGE 0.05

static bool trainer_waits_for_actors(const activity *a, const time_mark *start) {
    const int64_t *now = a->latest.phase_ms, *then = start->phase_ms;
    const int64_t waited =
        now[PHASE_GENERATION] - then[PHASE_GENERATION] + now[PHASE_TRANSFER] - then[PHASE_TRANSFER];
    return (double)waited > WORTH_A_CHANGE * (double)(a->latest.at - start->at);
}

/* Idle engines cost no time while the trainer does not wait for them. */
static const char *advice(const activity *a, const time_mark *start, const double *shares) {
    if (a->commits < 3 || !trainer_waits_for_actors(a, start))
        return NULL;
    if (shares[LEDGER_USE_DRAINING] > WORTH_A_CHANGE)
        return "engines idle while they drain: activating in flight would help, and so would more "
               "lag";
    if (shares[LEDGER_USE_NO_JOBS] > WORTH_A_CHANGE)
        return "engines run out of jobs while the trainer waits: more lag would help";
    return NULL;
}

json_t *usage_describe(const activity *a) {
    const time_mark *start = activity_recent_start(a);
    double shares[LEDGER_USE_COUNT], total = 0;
    for (ledger_use use = 0; use < LEDGER_USE_COUNT; use++) {
        shares[use] = a->latest.engine_ms[use] - start->engine_ms[use];
        /* The hub has begun a new ledger since. */
        if (shares[use] < 0)
            return json_null();
        total += shares[use];
    }
    if (shares[LEDGER_USE_GENERATING] == 0)
        return json_null();
    for (ledger_use use = 0; use < LEDGER_USE_COUNT; use++)
        shares[use] /= total;
    return json_pack("{s:f,s:{s:f,s:f,s:f},s:s?}", "share", shares[LEDGER_USE_GENERATING], "unused",
                     "draining", shares[LEDGER_USE_DRAINING], "no-jobs", shares[LEDGER_USE_NO_JOBS],
                     "waiting", shares[LEDGER_USE_WAITING], "advice", advice(a, start, shares));
}
