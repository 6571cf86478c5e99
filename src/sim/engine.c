/* An engine that batches continuously: every live sequence gains tokens at the same pace. */
#include "sim/world.h"

#define POSITION_SLACK 1e-6

static uint32_t live_sequences(const host *h) {
    uint32_t live = 0;
    for (size_t i = 0; i < h->task_count; i++)
        live += h->tasks[i].live;
    return live;
}

/* Tokens per millisecond for each sequence. */
static double pace(const world *w, const host *h, uint32_t live) {
    if (!live || !is_running(h) || h->activating)
        return 0;
    const double alone = h->spec->stream_speed, shared = h->spec->speed / live;
    const double speed =
        w->scenario->fills_gradually ? alone * shared / (alone + shared) : fmin(alone, shared);
    return speed / h->slowdown / 1000;
}

void engine_advance(world *w, host *h) {
    double elapsed = (double)(w->now - h->advanced_at);
    h->advanced_at = w->now;
    if (!h->id || elapsed == 0)
        return;
    uint32_t live = live_sequences(h);
    double gained = elapsed * pace(w, h, live);
    double possible = elapsed * h->spec->speed / h->slowdown / 1000;
    h->position += gained;
    w->possible_tokens += possible;
    w->generated_tokens += gained * live;
    if (live && h->staged != h->active && !h->activating)
        w->draining_tokens += possible - gained * live;
    for (size_t i = 0; i < h->task_count; i++) {
        task *t = &h->tasks[i];
        while (t->live && !t->endless &&
               t->began + t->lengths[t->live - 1] <= h->position + POSITION_SLACK)
            t->live--;
    }
}

int64_t engine_wait_ms(const world *w, const host *h) {
    double speed = pace(w, h, live_sequences(h)), next = INFINITY;
    for (size_t i = 0; i < h->task_count; i++) {
        const task *t = &h->tasks[i];
        if (t->live && !t->endless && t->began + t->lengths[t->live - 1] < next)
            next = t->began + t->lengths[t->live - 1];
    }
    return speed > 0 && isfinite(next) ? (int64_t)ceil((next - h->position) / speed) : SIM_FOREVER;
}

void engine_note_weights(const host *h, task *t) {
    ledger_weights weights = weights_of(h->active_incidents[SIM_REVERT] ? 0 : h->active);
    weights.digest.bytes[sizeof weights.digest - 1] ^= h->active_incidents[SIM_CORRUPT] != 0;
    t->output.used_count += t->output.used_count < KEPT_USED_VERSIONS;
    t->output.used[t->output.used_count - 1] = weights;
}

static void draw_lengths(const sim_workload *work, rng draws, task *t) {
    for (; t->live < work->group_size; t->live++) {
        double drawn = work->median_tokens * exp(work->sigma * random_normal(&draws));
        uint32_t length = (uint32_t)fmin(ceil(drawn), work->most_tokens), at = t->live;
        for (; at && t->lengths[at - 1] < length; at--)
            t->lengths[at] = t->lengths[at - 1];
        t->lengths[at] = length;
        t->output.tokens += length;
    }
    t->output.longest = t->lengths[0];
}

bool engine_admit(world *w, host *h, task *t) {
    const sim_workload *work = &w->scenario->work;
    uint32_t step = t->output.step, index = t->output.index;
    incidents_arm(w, step);
    /* Seeded by the prompt, so that every policy is given the same work. */
    rng own = random_fork((rng){w->scenario->seed}, (uint64_t)step << 32 | index);
    if (random_chance(&own, work->poison_share) || h->active_incidents[SIM_BREAK])
        return false;
    t->endless = random_chance(&own, work->endless_share) || h->active_incidents[SIM_HOARD];
    t->output.is_garbled = h->active_incidents[SIM_GARBLE];
    w->result->restarts += w->steps[step].prompts[index].starts > 0;
    draw_lengths(work, random_fork(own, w->steps[step].prompts[index].starts++), t);
    t->state = TASK_RUNNING;
    t->began = h->position;
    engine_note_weights(h, t);
    return true;
}

uint64_t engine_tokens(const world *w, const host *h, const task *t) {
    uint64_t tokens = 0;
    for (size_t i = 0; i < w->scenario->work.group_size; i++)
        tokens += min_u64(t->lengths[i], (uint64_t)(h->position - t->began));
    return tokens;
}
