#include "cases.h"

#include "sim/random.h"

#define MEGABIT (1000 * 1000 / 8)
#define TROUBLED_STEP 10
#define MID_BATCH_MS 15000

/* One group fills a narrow engine, so work is the limit. A wide one is like an A100 with an 8B
 * model: a batch hardly fills it, so the longest rollouts and the trainer are the limit. */
static const sim_host engine_hosts[ENGINE_KINDS] = {
    {.speed = 400, .stream_speed = 50, .capacity = 8},
    {.speed = 2000, .stream_speed = 80, .capacity = 32},
};

static void add_incident(fleet *f, sim_incident incident) {
    f->incidents[f->scenario.incident_count++] = incident;
}

/* In every other step on average, one host is taken away at any moment, and replaced. */
static void add_preemptions(fleet *f, uint64_t seed) {
    rng r = random_fork((rng){seed}, UINT64_MAX);
    for (uint32_t step = 0; step < FLEET_STEPS; step++) {
        sim_incident incident = {.kind = SIM_PREEMPT, .step = step, .duration_ms = 30000};
        incident.host = random_between(&r, 0, FLEET_HOSTS - 1);
        incident.delay_ms = random_between(&r, 0, 60000);
        if (random_chance(&r, 0.5))
            add_incident(f, incident);
    }
}

void fleet_init(fleet *f, engine_kind engines, fleet_case which, uint64_t seed) {
    f->scenario = (sim_scenario){.seed = seed,
                                 .work = {.steps = FLEET_STEPS,
                                          .groups = 64,
                                          .group_size = 8,
                                          .median_tokens = 600,
                                          .sigma = 0.8,
                                          .most_tokens = 4096},
                                 .lag = 1,
                                 .train_ms = 40000,
                                 .activation_ms = 1000,
                                 .heartbeat_ms = 5000,
                                 .commit_ms = 2,
                                 .stall_ms = 60 * 60 * 1000,
                                 .delta_bytes = 70 * 1000 * 1000,
                                 .anchor_bytes = 11ULL * 1000 * 1000 * 1000,
                                 .hosts = f->hosts,
                                 .host_count = FLEET_HOSTS,
                                 .incidents = f->incidents};
    for (size_t i = 0; i < FLEET_HOSTS; i++) {
        sim_host *host = &f->hosts[i];
        *host = engine_hosts[engines];
        host->bandwidth = 1000 * MEGABIT;
        host->latency_ms = 25;
        if (which == CASE_MIXED && i % 2) {
            host->speed *= 1.7;
            host->stream_speed *= 1.7;
        }
    }
    sim_incident trouble = {
        .step = TROUBLED_STEP, .delay_ms = MID_BATCH_MS, .duration_ms = SIM_FOREVER, .factor = 5};
    if (which == CASE_SLOWDOWN) {
        trouble.kind = SIM_SLOW;
        add_incident(f, trouble);
    } else if (which == CASE_THIN_LINK) {
        f->hosts[0].bandwidth = 20 * MEGABIT;
    } else if (which == CASE_QUARTER_LOST) {
        for (trouble.kind = SIM_CRASH; trouble.host < FLEET_HOSTS / 4; trouble.host++)
            add_incident(f, trouble);
    } else if (which == CASE_PREEMPTION) {
        add_preemptions(f, seed);
    }
}

const char *engine_name(engine_kind engines) {
    return engines == ENGINES_NARROW ? "Narrow" : "Wide";
}

const char *case_name(fleet_case which) {
    static const char *const names[CASE_COUNT] = {"All alike",      "Half 1.7x faster",
                                                  "One slows 5x",   "One on 20 Mbit/s",
                                                  "A quarter lost", "Preemption"};
    return names[which];
}
