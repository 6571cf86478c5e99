/* The time that messages take on a link with a limited rate. */
#include "sim/world.h"

#define SMALL_MESSAGE_BYTES 64
#define SMALL_SIZE_DIVISOR 100

/* Keyed by the prompt, so that every attempt at it is as large. */
static uint64_t size_of(const world *w, uint64_t step, uint32_t index, bool is_result) {
    const sim_workload *work = &w->scenario->work;
    rng own = random_fork((rng){w->scenario->seed + 1 + is_result}, step << 32 | index);
    const uint64_t bytes = is_result ? work->result_bytes : work->job_bytes;
    return random_chance(&own, work->large_share) ? bytes : bytes / SMALL_SIZE_DIVISOR;
}

static uint64_t message_bytes(const world *w, const message *m) {
    if (m->kind == TO_HOST_GRANT)
        return SMALL_MESSAGE_BYTES + size_of(w, m->job.batch, m->job.index, false);
    if (m->kind == TO_HUB && m->event.kind == LEDGER_RESULT)
        return SMALL_MESSAGE_BYTES + size_of(w, m->output.step, m->output.index, true);
    return SMALL_MESSAGE_BYTES;
}

/* The same messages pass a job or a result as on a real connection. */
static bool overtakes(const message *m) {
    if (m->kind != TO_HUB)
        return m->kind == TO_HOST_ANSWER;
    return m->event.kind != LEDGER_RESULT && m->event.kind != LEDGER_LEAVE;
}

int64_t queue_message(world *w, const message *m) {
    host *h = m->host;
    if (!h->link || (!h->link->is_first_release && overtakes(m)))
        return 0;
    lane *queue = m->kind == TO_HUB ? &h->up : &h->down;
    const uint64_t rate = m->kind == TO_HUB ? h->link->up : h->link->down;
    const int64_t begins = queue->free_at > w->now ? queue->free_at : w->now;
    queue->free_at = begins + (int64_t)(1000 * message_bytes(w, m) / rate);
    return queue->free_at - w->now;
}

void queues_reset(host *h) {
    h->down = h->up = (lane){0};
}
