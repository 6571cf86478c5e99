#include "chaos.h"

#include "sim/random.h"

#define MBIT (1000 * 1000 / 8.0)

static sim_host random_host(rng *r) {
    sim_host host = {.stream_speed = random_between(r, 20, 100)};
    host.speed = host.stream_speed * random_between(r, 1, 8);
    host.capacity = random_between(r, 1, 6);
    host.bandwidth = random_between(r, 1, 100) * MIB;
    host.latency_ms = random_between(r, 0, 300);
    return host;
}

static uint64_t random_rate(rng *r) {
    return (uint64_t)(MBIT * pow(100, random_unit(r)));
}

/* Each direction has 1 to 100 Mbit/s, and a round trip takes up to 3 s. */
static void add_thin_links(sim_chaos *chaos, rng *r) {
    sim_scenario *s = &chaos->scenario;
    for (size_t i = 0; i < s->host_count; i++) {
        chaos->hosts[i].latency_ms = random_between(r, 0, 1500);
        chaos->links[i].down = random_rate(r);
        chaos->links[i].up = random_rate(r);
        chaos->links[i].is_first_release = random_chance(r, 0.25);
    }
    s->links = chaos->links;
    s->work.large_share = 0.2;
    s->work.job_bytes = 2 * MIB;
    s->work.result_bytes = 8 * MIB;
    s->options.deadline_ms *= 5;
}

static sim_incident random_incident(rng *r, const sim_scenario *s) {
    sim_incident incident = {.kind = random_between(r, 0, SIM_INCIDENT_KINDS - 1)};
    incident.step = random_between(r, 0, s->work.steps - 1);
    incident.delay_ms = random_between(r, 0, 8000);
    incident.duration_ms = random_between(r, 0, random_chance(r, 0.5) ? 3000 : 60000);
    incident.host = random_between(r, 0, (uint32_t)s->host_count - 1);
    incident.factor = random_between(r, 2, 8);
    /* The first host always comes back, so the run must end. */
    if (incident.host && incident.kind < SIM_HUB_CRASH && random_chance(r, 0.3))
        incident.duration_ms = SIM_FOREVER;
    return incident;
}

/* One draw a statement: C leaves the order within an initialiser to the compiler. */
void sim_chaos_init(sim_chaos *chaos, uint64_t seed) {
    rng draws = random_fork((rng){seed}, UINT64_MAX), *r = &draws;
    sim_scenario *s = &chaos->scenario;
    *s = (sim_scenario){.seed = seed,
                        .work = {.group_size = 2,
                                 .median_tokens = 150,
                                 .sigma = 0.8,
                                 .most_tokens = 1000,
                                 .poison_share = 0.02,
                                 .endless_share = 0.01,
                                 .replace_share = 0.2},
                        .heartbeat_ms = 2000,
                        .stall_ms = 60 * 60 * 1000,
                        .job_limit_ms = 60 * 60 * 1000,
                        .delta_bytes = 5 * MIB,
                        .anchor_bytes = 50 * MIB,
                        .repeat_share = 0.05,
                        .hosts = chaos->hosts,
                        .incidents = chaos->incidents};
    s->work.steps = random_between(r, 3, 8);
    s->work.groups = random_between(r, 1, 12);
    s->options.policy = random_chance(r, 0.6) ? LEDGER_POLICY_DEFAULT
                                              : random_between(r, 1, LEDGER_POLICY_COUNT - 1);
    s->options.max_attempts = random_between(r, 1, 4);
    s->options.first_lease_ms = random_between(r, 5000, 30000);
    s->options.least_lease_ms = random_between(r, 3000, 10000);
    s->options.deadline_ms = random_between(r, 20000, 60000);
    s->options.in_flight = random_chance(r, 0.4);
    s->lag = random_between(r, 0, 3);
    s->checkpoint_steps = random_between(r, 1, 3);
    s->train_ms = random_between(r, 0, 8000);
    s->activation_ms = random_between(r, 0, 1500);
    /* Long enough for crashes to fall between a step and its commit. */
    s->commit_ms = random_between(r, 0, 500);
    s->host_count = random_between(r, 1, COUNT_OF(chaos->hosts));
    for (size_t i = 0; i < s->host_count; i++)
        chaos->hosts[i] = random_host(r);
    s->incident_count = random_between(r, 2, COUNT_OF(chaos->incidents));
    for (size_t i = 0; i < s->incident_count; i++)
        chaos->incidents[i] = random_incident(r, s);
    if (random_chance(r, 0.5))
        add_thin_links(chaos, r);
}
