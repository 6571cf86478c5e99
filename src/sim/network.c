/* Messages between hosts and the hub: in order on a connection, and lost with it. */
#include "sim/world.h"

#include <stdlib.h>

#define LATEST_REPEAT_MS 30000
#define LATEST_NOTICE_MS 20000
#define PAUSED_RETRY_MS 500

static void arrive(world *w, void *owner) {
    message *m = owner;
    if (m->kind == TO_HUB) {
        hub_model_receive(w, m);
    } else if (m->connection == m->host->connection) {
        if (!is_running(m->host)) {
            wake_after(w, &m->arrival, PAUSED_RETRY_MS - w->now % PAUSED_RETRY_MS);
            return;
        }
        host_receive(w, m);
    }
    free(m);
}

static void post(world *w, const message *contents, int64_t delay) {
    const host *h = contents->host;
    size_t held = contents->event.kind == LEDGER_JOIN ? h->task_count : 0;
    message *m = malloc(sizeof *m + held * sizeof *m->leases);
    if (!m) {
        world_allocated(w, false);
        return;
    }
    *m = *contents;
    m->arrival = (wakeup){.callback = arrive, .owner = m};
    for (size_t i = 0; i < held; i++)
        m->leases[i] = h->tasks[i].lease;
    m->event.leases = m->leases;
    m->event.used = m->output.used;
    m->event.count = m->event.kind == LEDGER_JOIN ? held : m->output.used_count;
    if (!world_allocated(w, timer_set(&w->wakeups, &m->arrival.timer, w->now + delay)))
        free(m);
}

static int64_t upstream_ms(world *w, host *h, uint64_t tokens) {
    if (!w->scenario->wan)
        return h->spec->latency_ms;
    int64_t at = hub_model_turn(w, w->now + flows_upstream_ms(w, h, tokens) + h->spec->latency_ms);
    h->heard_at = at > h->heard_at ? at : h->heard_at;
    return h->heard_at - w->now;
}

static void post_and_repeat(world *w, const message *m, bool may_repeat) {
    int64_t latency = m->host->spec->latency_ms;
    /* The hub sees a transfer for itself, in the bytes that its connection moves. */
    if (m->kind != TO_HUB)
        latency += queue_message(w, m);
    else if (m->event.kind != LEDGER_TRANSFER)
        latency = upstream_ms(w, m->host, m->output.tokens) + queue_message(w, m);
    post(w, m, latency);
    if (may_repeat && random_chance(&w->noise, w->scenario->repeat_share))
        post(w, m, latency + random_between(&w->noise, 0, LATEST_REPEAT_MS));
}

void send_to_hub(world *w, host *h, ledger_event event, const rollout *output) {
    if (!h->connection)
        return;
    message m = {.kind = TO_HUB, .host = h, .connection = h->connection, .event = event};
    m.event.actor = h->id;
    m.event.round_trip_ms = (uint32_t)(2 * h->spec->latency_ms);
    if (output)
        m.output = *output;
    post_and_repeat(w, &m, event.lease != 0);
}

void send_to_host(world *w, host *h, message_kind kind, const ledger_job_row *job) {
    message m = {.kind = kind, .host = h, .connection = h->hub_connection, .job = *job};
    post_and_repeat(w, &m, true);
}

void connection_break(world *w, host *h) {
    if (!h->connection)
        return;
    message m = {.kind = TO_HUB,
                 .host = h,
                 .connection = h->connection,
                 .event = {.kind = LEDGER_DISCONNECT, .actor = h->id}};
    post(w, &m, upstream_ms(w, h, 0) + random_between(&w->noise, 0, LATEST_NOTICE_MS));
    h->connection = 0;
    queues_reset(h);
    wake_cancel(w, &h->fetch);
}

int64_t transfer_ms(const sim_host *spec, uint64_t bytes) {
    return spec->latency_ms + (int64_t)(1000 * (double)bytes / (double)spec->bandwidth);
}

void network_free(world *w) {
    for (size_t i = 0; i < w->wakeups.count; i++) {
        wakeup *waiting = (wakeup *)w->wakeups.heap[i];
        if (waiting->callback == arrive)
            free(waiting->owner);
    }
}
