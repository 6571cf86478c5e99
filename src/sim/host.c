/* An actor's process: it follows versions, runs its grants and reports to the hub. */
#include "sim/world.h"

static void send_report(world *w, host *h, ledger_event_kind kind) {
    uint64_t bandwidth = h->place ? h->transfer.bandwidth : h->spec->bandwidth;
    ledger_report report = {weights_of(h->active), h->staged, bandwidth, h->spec->capacity};
    send_to_hub(w, h, (ledger_event){.kind = kind, .report = report}, NULL);
}

static void send_progress(world *w, host *h, const task *t) {
    ledger_event event = {
        .kind = LEDGER_PROGRESS, .lease = t->lease, .tokens = engine_tokens(w, h, t)};
    send_to_hub(w, h, event, NULL);
}

static void send_result(world *w, host *h, const task *t) {
    ledger_event event = {.kind = LEDGER_RESULT, .lease = t->lease, .tokens = t->output.tokens};
    send_to_hub(w, h, event, &t->output);
}

static void remove_task(host *h, size_t at) {
    h->task_count--;
    memmove(&h->tasks[at], &h->tasks[at + 1], (h->task_count - at) * sizeof *h->tasks);
}

static uint32_t send_finished(world *w, host *h) {
    uint32_t running = 0;
    for (size_t i = 0; i < h->task_count; i++) {
        task *t = &h->tasks[i];
        if (t->state == TASK_RUNNING && !t->live) {
            t->state = TASK_SENT;
            send_result(w, h, t);
        }
        running += t->state == TASK_RUNNING;
    }
    return running;
}

static void start_queued(world *w, host *h, uint32_t running) {
    for (size_t i = 0; i < h->task_count && running < h->spec->capacity;) {
        task *t = &h->tasks[i];
        if (t->state != TASK_QUEUED) {
            i++;
        } else if (engine_admit(w, h, t)) {
            running++;
            send_progress(w, h, t);
        } else {
            send_to_hub(w, h, (ledger_event){.kind = LEDGER_FAIL, .lease = t->lease}, NULL);
            remove_task(h, i);
        }
    }
}

static void note_phases(world *w, const host *h) {
    meter_host_phase(w, h, WAN_PAUSE, h->activating);
    meter_host_phase(w, h, WAN_GENERATE, h->decode.timer.place != 0);
}

void host_work(world *w, host *h) {
    if (is_running(h)) {
        uint32_t running = send_finished(w, h);
        if (h->draining && !h->task_count) {
            send_to_hub(w, h, (ledger_event){.kind = LEDGER_LEAVE}, NULL);
            host_stop(w, h);
            return;
        }
        if (!h->activating && h->staged != h->active &&
            (!running || w->scenario->options.in_flight)) {
            h->activating = true;
            h->incoming = h->staged;
            wake_after(w, &h->activation,
                       h->place ? h->place->pause_ms : w->scenario->activation_ms);
        }
        if (!h->activating && !h->draining)
            start_queued(w, h, running);
    }
    wake_after(w, &h->decode, engine_wait_ms(w, h));
    if (h->place && h->task_count && !h->heartbeat.timer.place)
        wake_after(w, &h->heartbeat, w->scenario->heartbeat_ms);
    note_phases(w, h);
}

static void decode(world *w, void *owner) {
    engine_advance(w, owner);
    host_work(w, owner);
}

static void activate(world *w, void *owner) {
    host *h = owner;
    engine_advance(w, h);
    h->activating = false;
    h->active = h->incoming;
    for (size_t i = 0; i < h->task_count; i++)
        if (h->tasks[i].state == TASK_RUNNING)
            engine_note_weights(h, &h->tasks[i]);
    send_report(w, h, LEDGER_REPORT);
    host_work(w, h);
}

void host_fetch(world *w, host *h) {
    if (h->place) {
        transfer_begin(w, h);
        return;
    }
    if (!h->connection || h->fetch.timer.place || h->staged == w->hub.head)
        return;
    /* A new host stages nothing until it has what is now the newest version. */
    int64_t ms = 0;
    h->transfer.version = h->staged;
    do {
        const file_key next = store_model_next_file(w, h, h->transfer.version);
        ms += transfer_ms(h->spec, store_model_bytes(w, &next));
        h->transfer.version = (uint64_t)next.to.number;
    } while (h->staged == LEDGER_NO_VERSION && h->transfer.version < w->hub.head);
    wake_after(w, &h->fetch, ms);
}

void host_stage(world *w, host *h, uint64_t version) {
    engine_advance(w, h);
    h->staged = version;
    send_report(w, h, LEDGER_REPORT);
    host_work(w, h);
}

static void stage(world *w, void *owner) {
    host *h = owner;
    if (is_running(h)) {
        host_stage(w, h, h->transfer.version);
        host_fetch(w, h);
    }
}

static void beat(world *w, void *owner) {
    host *h = owner;
    /* On a WAN a host can idle for days, so host_work() sets heartbeats only while it has jobs. */
    if (!h->place)
        wake_after(w, &h->heartbeat, w->scenario->heartbeat_ms);
    if (!is_running(h))
        return;
    engine_advance(w, h);
    const bool is_sending = h->up.free_at > w->now || h->heard_at > w->now + h->spec->latency_ms;
    bool is_idle = true;
    for (size_t i = 0; i < h->task_count; i++) {
        if (h->tasks[i].state == TASK_RUNNING) {
            send_progress(w, h, &h->tasks[i]);
            is_idle = false;
        }
    }
    if (is_sending || h->down.free_at > w->now)
        send_to_hub(w, h, (ledger_event){.kind = LEDGER_TRANSFER, .is_result = is_sending}, NULL);
    if (is_idle)
        send_report(w, h, LEDGER_REPORT);
    host_work(w, h);
}

void host_receive(world *w, const message *m) {
    host *h = m->host;
    engine_advance(w, h);
    size_t at = 0;
    while (at < h->task_count && h->tasks[at].lease != m->job.lease)
        at++;
    if (m->kind == TO_HOST_RECALL) {
        if (at < h->task_count && h->tasks[at].state == TASK_QUEUED &&
            !(h->link && h->link->is_first_release)) {
            remove_task(h, at);
            send_to_hub(w, h, (ledger_event){.kind = LEDGER_HAND_BACK, .lease = m->job.lease},
                        NULL);
        }
    } else if (m->kind != TO_HOST_GRANT) {
        if (at < h->task_count)
            remove_task(h, at);
    } else if (at == h->task_count && !h->draining &&
               world_allocated(w, ARRAY_RESERVE(h->tasks, h->task_capacity, h->task_count))) {
        h->tasks[h->task_count++] =
            (task){.lease = m->job.lease,
                   .output = {.step = (uint32_t)m->job.batch, .index = m->job.index}};
    }
    host_work(w, h);
}

void host_connect(world *w, host *h) {
    if (h->connection || !is_running(h) || h->active_incidents[SIM_PARTITION] || !w->hub.ledger)
        return;
    h->connection = ++w->last_id;
    h->troubled_at = w->now;
    queues_reset(h);
    send_report(w, h, LEDGER_JOIN);
    if (h->draining)
        send_to_hub(w, h, (ledger_event){.kind = LEDGER_DRAIN}, NULL);
    for (size_t i = 0; i < h->task_count; i++)
        if (h->tasks[i].state == TASK_SENT)
            send_result(w, h, &h->tasks[i]);
    host_fetch(w, h);
}

void host_start(world *w, host *h, uint64_t version) {
    engine_advance(w, h);
    h->id = ++w->last_id;
    h->active = h->staged = version;
    h->decode = (wakeup){.callback = decode, .owner = h};
    h->activation = (wakeup){.callback = activate, .owner = h};
    h->fetch = (wakeup){.callback = stage, .owner = h};
    h->heartbeat = (wakeup){.callback = beat, .owner = h};
    world_allocated(w, map_put(&w->hosts_by_id, h->id, h));
    wake_after(w, &h->heartbeat, w->scenario->heartbeat_ms);
    bounds_note_speed(w);
    if (h->place) {
        transfer_reset(w, h, version);
        incidents_arm_preemption(w, h);
    }
    host_connect(w, h);
}

void host_stop(world *w, host *h) {
    engine_advance(w, h);
    connection_break(w, h);
    h->id = h->task_count = 0;
    h->draining = h->activating = false;
    wake_cancel(w, &h->decode);
    wake_cancel(w, &h->activation);
    wake_cancel(w, &h->heartbeat);
    if (h->place)
        transfer_reset(w, h, LEDGER_NO_VERSION);
    note_phases(w, h);
    bounds_note_speed(w);
}
