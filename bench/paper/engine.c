#include "engine.h"

#include "scale.h"
#include "sim/random.h"

#include <err.h>

typedef struct {
    double pace, next_end;
} outlook;

static outlook look_ahead(const engine *e) {
    double live = 0, next_end = INFINITY;
    for (const task *t = e->tasks; t < e->tasks + e->count; t++) {
        for (size_t i = 0; i < e->group_size; i++) {
            if (t->ends[i] > e->position) {
                live++;
                next_end = fmin(next_end, t->ends[i]);
            }
        }
    }
    return (outlook){live > 0 ? fmin(e->stream_speed, e->speed / live) : 0, next_end};
}

double engine_next_end(const engine *e) {
    outlook o = look_ahead(e);
    return o.pace > 0 ? e->advanced_at + (o.next_end - e->position) / o.pace : INFINITY;
}

/* One ending at a time, so that waking late costs the other sequences nothing. */
static void advance(engine *e, double now) {
    for (double at; (at = engine_next_end(e)) <= now; e->advanced_at = at)
        e->position = look_ahead(e).next_end;
    e->position += (now - e->advanced_at) * look_ahead(e).pace;
    e->advanced_at = now;
}

void engine_pause(engine *e, double began, double ended) {
    advance(e, began);
    e->advanced_at = ended;
}

void engine_open(engine *e) {
    e->speed = setting("tokens_per_second");
    e->stream_speed = setting("sequence_tokens_per_second");
    e->group_size = (size_t)setting("group");
    if (e->group_size > SIM_MAX_GROUP)
        errx(2, "a group has at most %d sequences", SIM_MAX_GROUP);
}

void engine_start(engine *e, const spw_job *job, double now) {
    advance(e, now);
    task *t = &e->tasks[e->count++];
    *t = (task){.job = job, .began_at = now};
    /* The simulator's draws for a first attempt, so that both meet the same work. */
    rng prompt = random_fork((rng){(uint64_t)setting("seed")}, job->batch << 32 | job->index);
    rng draws = random_fork(prompt, 0);
    for (size_t i = 0; i < e->group_size; i++) {
        double drawn = setting("median_tokens") * exp(setting("sigma") * random_normal(&draws));
        double length = fmin(ceil(drawn), setting("max_tokens"));
        t->ends[i] = e->position + length;
        t->last_end = fmax(t->last_end, t->ends[i]);
        t->tokens += (uint64_t)length;
    }
}

bool engine_take_ended(engine *e, double now, task *ended) {
    advance(e, now);
    for (task *t = e->tasks; t < e->tasks + e->count; t++) {
        if (t->last_end <= e->position) {
            *ended = *t;
            *t = e->tasks[--e->count];
            return true;
        }
    }
    return false;
}
