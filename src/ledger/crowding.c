/* Measures whether the engines share their speed among their jobs, or have room for more.
 *
 * Batches run at different loads. The slope of log(time for a token) against log(jobs running) is
 * 1 on full engines, and 0 on engines with room. */
#include "ledger/state.h"

#include <math.h>

#define KEPT_PER_BATCH 0.99
/* Added to the loads' variance, so that the slope fades while the load never changes. Then more
 * jobs are let in, which measures it again. */
#define LEAST_VARIANCE 0.003
#define FULL_SLOPE 0.7

void crowding_note_batch(crowding *c, const history *jobs) {
    const double x = log(jobs->job_ms / jobs->engine_ms), y = log(jobs->job_ms / jobs->tokens);
    const double kept = KEPT_PER_BATCH;
    *c = (crowding){.count = kept * c->count + 1,
                    .x = kept * c->x + x,
                    .y = kept * c->y + y,
                    .xx = kept * c->xx + x * x,
                    .xy = kept * c->xy + x * y,
                    .yy = kept * c->yy + y * y};
}

double crowding_level(const crowding *c) {
    if (c->count <= 2)
        return 0;
    const double xx = c->xx - c->x * c->x / c->count + LEAST_VARIANCE,
                 xy = c->xy - c->x * c->y / c->count, yy = c->yy - c->y * c->y / c->count;
    /* Holding jobs back from an engine with room costs more than crowding a full one, so the slope
     * is taken one standard error low. */
    const double error = sqrt(fmax(0, yy - xy * xy / xx) / (c->count - 2) / xx);
    return pow(fmax(0, fmin(1, (xy / xx - error) / FULL_SLOPE)), 2);
}
