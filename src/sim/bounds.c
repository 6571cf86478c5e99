/* Lower bounds on the time that any scheduler would need for the rollouts of this run. */
#include "sim/world.h"

#include <stdlib.h>

void bounds_note_speed(world *w) {
    double speed = 0;
    for (size_t i = 0; i < w->scenario->host_count; i++)
        if (w->hosts[i].id)
            speed += w->hosts[i].spec->speed / w->hosts[i].slowdown / 1000;
    if (world_allocated(w, ARRAY_RESERVE(w->speeds, w->speed_capacity, w->speed_count)))
        w->speeds[w->speed_count++] = (speed_change){w->now, speed};
}

static double work_bound(const world *w) {
    double left = (double)w->result->tokens;
    const speed_change *span = w->speeds, *last = &w->speeds[w->speed_count - 1];
    for (; span < last && span->speed * (double)(span[1].at - span->at) < left; span++)
        left -= span->speed * (double)(span[1].at - span->at);
    return (double)span->at + (span->speed > 0 ? left / span->speed : 0);
}

static double chain_bound(const world *w, double *committed) {
    const sim_scenario *s = w->scenario;
    double fastest = 0, sync = INFINITY, whole = 0;
    for (size_t i = 0; i < s->host_count; i++) {
        fastest = fmax(fastest, s->hosts[i].stream_speed / 1000);
        sync = fmin(sync, (double)(transfer_ms(&s->hosts[i], s->delta_bytes) + s->activation_ms));
    }
    for (uint32_t step = 0; step < s->work.steps; step++) {
        double start = step > s->lag ? committed[step - s->lag] + sync : 0;
        whole = fmax(committed[step], start + w->steps[step].longest / fastest);
        committed[step + 1] = whole + (double)s->train_ms;
    }
    return whole;
}

void bounds_compute(world *w) {
    double *committed = calloc((size_t)w->scenario->work.steps + 1, sizeof *committed);
    if (!committed) {
        world_allocated(w, false);
        return;
    }
    w->result->work_bound_ms = work_bound(w);
    w->result->chain_bound_ms = chain_bound(w, committed);
    free(committed);
}
