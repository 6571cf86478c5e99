/* The hub: it drives the ledger, commits rows in groups, and only then sends messages. */
#include "sim/world.h"

/* Each scheduling pass visits every actor. To plan a large fleet in seconds, its hub acts in turns:
 * between TURNS_A_STEP and twice that many in each training step. */
#define LARGE_FLEET 256
#define TURNS_A_STEP 250

int64_t hub_model_turn(const world *w, int64_t due) {
    if (!w->scenario->wan || w->scenario->host_count < LARGE_FLEET)
        return due;
    int64_t step_ms = w->now / (w->trainer.step + 1), turn_ms = 1;
    while (2 * turn_ms * TURNS_A_STEP <= step_ms)
        turn_ms *= 2;
    return (due + turn_ms - 1) / turn_ms * turn_ms;
}

static void store_row(world *w, const pending *p) {
    const ledger_action *action = &p->action;
    if (action->kind == LEDGER_SAVE_RUN) {
        w->hub.run = action->run;
        return;
    }
    step_record *s = &w->steps[action->batch.number];
    if (action->kind == LEDGER_ADD_BATCH || action->kind == LEDGER_DELETE_BATCH) {
        s->stored = action->kind == LEDGER_ADD_BATCH;
        s->row = action->batch;
        s->job_count = 0;
        return;
    }
    prompt *stored = &s->prompts[action->job.index];
    /* The trainer has refused the result that was acknowledged. */
    if (stored->row.state == LEDGER_JOB_DONE && stored->output.is_garbled)
        stored->acknowledged = 0;
    stored->row = action->job;
    stored->output = p->output;
    if (action->kind == LEDGER_ADD_JOB) {
        s->job_count++;
        stored->acknowledged = 0;
    }
}

static void send_if_connected(world *w, const pending *p, message_kind kind) {
    if (p->connection && p->connection == p->host->hub_connection)
        send_to_host(w, p->host, kind, &p->action.job);
}

static void commit(world *w, void *owner) {
    hub_model *hub = owner;
    for (size_t i = 0; i < hub->pending_count; i++) {
        const pending *p = &hub->pending[i];
        check_stored(w, p);
        if (p->is_answer)
            send_if_connected(w, p, TO_HOST_ANSWER);
        else if (p->action.kind == LEDGER_GRANT)
            send_if_connected(w, p, TO_HOST_GRANT);
        else if (p->action.kind == LEDGER_REVOKE)
            send_if_connected(w, p, TO_HOST_REVOKE);
        else if (p->action.kind == LEDGER_RECALL)
            send_if_connected(w, p, TO_HOST_RECALL);
        else if (p->action.kind <= LEDGER_SAVE_JOB)
            store_row(w, p);
    }
    bool trainer_has_news = !w->trainer.epoch;
    for (size_t i = 0; i < hub->pending_count; i++)
        trainer_has_news |= hub->pending[i].action.kind == LEDGER_FINISHED ||
                            (hub->pending[i].is_answer && w->scenario->carry_steps);
    hub->pending_count = 0;
    if (trainer_has_news)
        trainer_model_poll(w);
}

static void hold_for_commit(world *w, pending p) {
    hub_model *hub = &w->hub;
    if (!world_allocated(w, ARRAY_RESERVE(hub->pending, hub->pending_capacity, hub->pending_count)))
        return;
    if (p.action.kind != LEDGER_SAVE_RUN &&
        (p.host = map_get(&w->hosts_by_id, p.action.job.actor)) &&
        p.host->hub_id == p.action.job.actor)
        p.connection = p.host->hub_connection;
    hub->pending[hub->pending_count++] = p;
    if (!hub->commit.timer.place)
        wake_after(w, &hub->commit, w->scenario->commit_ms);
}

spw_status hub_model_step(world *w, const ledger_event *event, const rollout *output) {
    hub_model *hub = &w->hub;
    sim_step_fn step = w->scenario->step ? w->scenario->step : ledger_step;
    ledger_outcome outcome;
    spw_error err;
    spw_status status = step(hub->ledger, event, w->now, &outcome, &err);
    if (status != SPW_OK && status != SPW_DENIED)
        world_fail(w, status, "the ledger declined an event: %s", err.message);
    check_step(w, event, &outcome);
    for (size_t i = 0; i < outcome.count; i++)
        hold_for_commit(
            w, (pending){.action = outcome.actions[i], .output = output ? *output : (rollout){0}});
    if (output && outcome.verdict != LEDGER_NO_VERDICT) {
        ledger_action answer = {.kind = LEDGER_REVOKE,
                                .job = {.lease = event->lease, .actor = event->actor}};
        hold_for_commit(w, (pending){.action = answer,
                                     .is_answer = true,
                                     .verdict = outcome.verdict,
                                     .output = *output});
    }
    int64_t deadline = ledger_deadline(hub->ledger);
    if (deadline < w->now)
        world_fail(w, SPW_MISMATCH, "the ledger asks for a tick in the past");
    else
        wake_after(w, &hub->tick,
                   deadline == LEDGER_NEVER ? SIM_FOREVER : hub_model_turn(w, deadline) - w->now);
    return status;
}

static void tick(world *w, void *owner) {
    (void)owner;
    hub_model_step(w, &(ledger_event){.kind = LEDGER_TICK}, NULL);
}

static void close_connection(world *w, host *h) {
    h->hub_connection = 0;
    hub_model_step(w, &(ledger_event){.kind = LEDGER_DISCONNECT, .actor = h->hub_id}, NULL);
}

void hub_model_receive(world *w, message *m) {
    host *h = m->host;
    if (m->event.kind == LEDGER_JOIN && m->connection == h->connection) {
        if (h->hub_connection && h->hub_id != m->event.actor)
            close_connection(w, h);
        h->hub_connection = m->connection;
        h->hub_id = m->event.actor;
    }
    if (m->connection != h->hub_connection)
        return;
    if (m->event.kind == LEDGER_DISCONNECT || m->event.kind == LEDGER_LEAVE)
        h->hub_connection = 0;
    else if (m->connection != h->connection && h->active_incidents[SIM_PARTITION])
        return;
    hub_model_step(w, &m->event, &m->output);
}

static void announce(world *w, uint64_t version) {
    ledger_event event = {
        .kind = LEDGER_VERSION, .weights = weights_of(version), .bytes = w->scenario->delta_bytes};
    hub_model_step(w, &event, NULL);
}

void hub_model_publish(world *w) {
    store_model_commit(w, ++w->hub.head);
    announce(w, w->hub.head);
    for (size_t i = 0; i < w->scenario->host_count; i++)
        host_fetch(w, &w->hosts[i]);
}

static spw_status restore(world *w, spw_error *err) {
    hub_model *hub = &w->hub;
    TRY(ledger_open(&hub->ledger, err));
    TRY(ledger_restore_run(hub->ledger, &hub->run, err));
    for (size_t i = 0; i < w->scenario->work.steps; i++) {
        const step_record *s = &w->steps[i];
        if (s->stored)
            TRY(ledger_restore_batch(hub->ledger, &s->row, err));
        for (size_t k = 0; k < s->job_count; k++)
            TRY(ledger_restore_job(hub->ledger, &s->prompts[k].row, w->now, err));
    }
    return SPW_OK;
}

void hub_model_start(world *w) {
    hub_model *hub = &w->hub;
    hub->tick = (wakeup){.callback = tick};
    hub->commit = (wakeup){.callback = commit, .owner = hub};
    spw_error err;
    spw_status status = restore(w, &err);
    if (status != SPW_OK) {
        world_fail(w, status, "the ledger was not restored: %s", err.message);
        return;
    }
    check_restored(w);
    for (uint64_t version = 0; version <= hub->head; version++)
        announce(w, version);
    for (size_t i = 0; i < w->scenario->host_count; i++)
        host_connect(w, &w->hosts[i]);
    trainer_model_reconnect(w);
}

void hub_model_tally(const world *w) {
    ledger_view view = ledger_describe(w->hub.ledger);
    for (size_t i = 0; i < LEDGER_VERDICT_COUNT; i++)
        w->result->verdicts[i] += view.verdicts[i];
    for (size_t i = 0; i < LEDGER_CAUSE_COUNT; i++)
        w->result->lost_leases[i] += view.lost_leases[i];
}

void hub_model_stop(world *w) {
    hub_model *hub = &w->hub;
    if (!hub->ledger)
        return;
    hub_model_tally(w);
    ledger_close(hub->ledger);
    hub->ledger = NULL;
    hub->pending_count = 0;
    wake_cancel(w, &hub->tick);
    wake_cancel(w, &hub->commit);
    for (size_t i = 0; i < w->scenario->host_count; i++) {
        w->hosts[i].hub_connection = 0;
        connection_break(w, &w->hosts[i]);
    }
}
