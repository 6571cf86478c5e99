/* Begins and ends faults. Overlapping faults of one kind last until the last of them ends. */
#include "sim/world.h"

#include <stdlib.h>

#define LONGEST_LIFE_HOURS 1e9

struct incident_run {
    wakeup change;
    const sim_incident *incident;
};

bool incidents_open(world *w) {
    w->incidents = calloc(w->scenario->incident_count + 1, sizeof *w->incidents);
    return w->incidents != NULL;
}

/* The hub's and the trainer's incidents are counted on the first host. */
static host *victim_of(const world *w, const sim_incident *incident) {
    return &w->hosts[incident->kind >= SIM_HUB_CRASH ? 0 : incident->host];
}

static void tell_of(const world *w, const sim_incident *incident, bool begins) {
    if (w->scenario->on_incident)
        w->scenario->on_incident(incident, begins, victim_of(w, incident)->id, w->now);
}

static void end(world *w, void *owner) {
    const sim_incident *incident = ((incident_run *)owner)->incident;
    host *h = victim_of(w, incident);
    tell_of(w, incident, false);
    h->troubled_at = w->now;
    engine_advance(w, h);
    bool is_last = --h->active_incidents[incident->kind] == 0;
    if (incident->kind == SIM_SLOW) {
        h->slowdown /= incident->factor;
        bounds_note_speed(w);
    } else if (is_last && incident->kind == SIM_HUB_CRASH) {
        hub_model_start(w);
    } else if (is_last && incident->kind == SIM_TRAINER_CRASH) {
        trainer_model_start(w);
    } else if (incident->kind <= SIM_DRAIN && !h->active_incidents[SIM_CRASH] &&
               !h->active_incidents[SIM_PREEMPT] && !h->active_incidents[SIM_DRAIN]) {
        host_stop(w, h);
        host_start(w, h, LEDGER_NO_VERSION);
    }
    host_connect(w, h);
    host_fetch(w, h);
    host_work(w, h);
}

static void take_away(world *w, host *h) {
    send_to_hub(w, h, (ledger_event){.kind = LEDGER_LEAVE}, NULL);
    host_stop(w, h);
}

static void begin(world *w, void *owner) {
    incident_run *run = owner;
    const sim_incident *incident = run->incident;
    host *h = victim_of(w, incident);
    tell_of(w, incident, true);
    engine_advance(w, h);
    bool is_first = h->active_incidents[incident->kind]++ == 0;
    switch (incident->kind) {
    case SIM_PREEMPT:
        take_away(w, h);
        break;
    case SIM_CRASH:
        host_stop(w, h);
        break;
    case SIM_DRAIN:
        h->draining = h->id != 0;
        send_to_hub(w, h, (ledger_event){.kind = LEDGER_DRAIN}, NULL);
        break;
    case SIM_PARTITION:
        connection_break(w, h);
        break;
    case SIM_SLOW:
        h->slowdown *= incident->factor;
        bounds_note_speed(w);
        break;
    case SIM_HUB_CRASH:
        hub_model_stop(w);
        break;
    case SIM_TRAINER_CRASH:
        if (is_first)
            trainer_model_stop(w);
        break;
    default: /* the engine looks these up */
        break;
    }
    host_work(w, h);
    run->change.callback = end;
    wake_after(w, &run->change, incident->duration_ms);
}

void incidents_arm(world *w, uint32_t step) {
    if (w->steps[step].begun)
        return;
    w->steps[step].begun = true;
    for (size_t i = 0; i < w->scenario->incident_count; i++) {
        const sim_incident *incident = &w->scenario->incidents[i];
        incident_run *run = &w->incidents[i];
        if (incident->step == step) {
            *run = (incident_run){{.callback = begin, .owner = run}, incident};
            wake_after(w, &run->change, incident->delay_ms);
        }
    }
}

static void replace(world *w, void *owner) {
    host_start(w, owner, LEDGER_NO_VERSION);
}

static void preempt(world *w, void *owner) {
    host *h = owner;
    take_away(w, h);
    h->preemption.callback = replace;
    wake_after(w, &h->preemption, h->place->replace_ms);
}

void incidents_arm_preemption(world *w, host *h) {
    if (h->place->preemptions_per_hour == 0)
        return;
    double hours = -log(random_unit(&h->preemption_rng)) / h->place->preemptions_per_hour;
    h->preemption = (wakeup){.callback = preempt, .owner = h};
    wake_after(w, &h->preemption, (int64_t)ceil(fmin(hours, LONGEST_LIFE_HOURS) * 3600 * 1000));
}
