/* Simulates each system of a scenario, and finds its bottleneck and the bandwidth it needs. */
#include "sim/plan.h"

#include "base/pool.h"

#include <math.h>
#include <stdlib.h>

#define STALL_MS (30LL * 24 * 3600 * 1000)
#define MONTH_SECONDS (30 * 24 * 3600.0)
#define COMMIT_MS 2
#define BUSY_TRAINER 0.99
#define SEARCH_STRIDE 16
/* A search ends when its bounds are within this ratio. Large batches are slow, so get COARSE. */
#define FINE_SEARCH 1.01
#define COARSE_SEARCH 1.1
#define LARGE_BATCH 1024

/* Special values that may be passed in place of a link rate. */
#define LINKS_AS_GIVEN 0.0
#define LINKS_IDEAL INFINITY

/* A run's inputs. The members point at each other, so do not copy it. */
typedef struct {
    sim_scenario sim;
    wan_scenario wan;
    wan_region regions[WAN_MAX_REGIONS];
    sim_host hosts[LEDGER_MAX_ACTORS];
} trial;

/* Real actors renew leases twice a second. Twice per job is equivalent, and cheaper to simulate. */
static void set_leases(const plan_scenario *p, sim_scenario *sim) {
    double jobs = ceil((double)p->work.groups / (double)p->host_count), job_seconds = 0;
    for (const sim_host *h = p->hosts; h < p->hosts + p->host_count; h++) {
        double sequences = fmin(jobs, h->capacity) * p->work.group_size;
        job_seconds =
            fmax(job_seconds, p->work.median_tokens / fmin(h->stream_speed, h->speed / sequences));
    }
    double lease_ms = fmin(fmax(LEDGER_LEAST_LEASE_MS, 1000 * job_seconds),
                           (double)INT32_MAX / LEDGER_FIRST_LEASE_FACTOR);
    sim->heartbeat_ms = (int64_t)(lease_ms / 2);
    sim->options.least_lease_ms = (uint32_t)lease_ms;
    sim->options.first_lease_ms = LEDGER_FIRST_LEASE_FACTOR * sim->options.least_lease_ms;
    sim->options.deadline_ms = UINT32_MAX;
}

static void lay_links(const plan_scenario *p, double mbit_per_second, trial *t) {
    for (size_t i = 0; i < p->region_count; i++) {
        t->regions[i] = p->regions[i];
        if (mbit_per_second == LINKS_IDEAL)
            t->regions[i] =
                (wan_region){.bandwidth = WAN_UNLIMITED, .lan_bandwidth = WAN_UNLIMITED};
        else if (mbit_per_second != LINKS_AS_GIVEN)
            t->regions[i].bandwidth = mbit_per_second * PLAN_MEGABIT;
    }
    for (size_t i = 0; i < p->host_count; i++) {
        const wan_region *region = &t->regions[p->places[i].region];
        t->hosts[i] = p->hosts[i];
        t->hosts[i].bandwidth = (uint64_t)region->bandwidth;
        t->hosts[i].latency_ms = llround(region->round_trip_ms / 2);
    }
    t->wan.uplink = mbit_per_second == LINKS_AS_GIVEN ? p->uplink : WAN_UNLIMITED;
}

/* A run that stalls is reported with zero time and zero tokens. */
static spw_status simulate(const plan_scenario *p, const plan_system *system,
                           double mbit_per_second, wan_result *out, spw_error *err) {
    trial *t = malloc(sizeof *t);
    if (!t)
        return FAIL_MEMORY(err);
    t->wan = (wan_scenario){.regions = t->regions,
                            .region_count = p->region_count,
                            .places = p->places,
                            .result_bytes_per_token = p->result_bytes_per_token,
                            .sync = system->sync,
                            .bucket = p->bucket,
                            .warm_up_steps = 2 * (p->lag + 1),
                            .measured_steps = p->work.steps};
    t->sim = (sim_scenario){.seed = p->seed,
                            .work = p->work,
                            .options = {.policy = system->policy, .in_flight = p->in_flight},
                            .lag = p->lag,
                            .carry_steps = p->carry_steps,
                            .train_ms = p->train_ms,
                            .commit_ms = COMMIT_MS,
                            .stall_ms = STALL_MS,
                            .delta_bytes = system->delta_bytes,
                            .anchor_bytes = system->anchor_bytes,
                            .dense_bytes = system->dense_bytes,
                            .hosts = t->hosts,
                            .host_count = p->host_count,
                            .fills_gradually = p->fills_gradually,
                            .wan = &t->wan};
    /* Extra steps give the last measured batch later ones to compete with, like the others. */
    t->sim.work.steps += t->wan.warm_up_steps + p->lag + 1;
    set_leases(p, &t->sim);
    lay_links(p, mbit_per_second, t);
    spw_status status = sim_run(&t->sim, &(sim_result){.wan = out}, err);
    free(t);
    if (status != SPW_TIMEOUT)
        return status;
    *out = (wan_result){0};
    return SPW_OK;
}

static double tokens_per_second(const wan_result *run) {
    return run->elapsed_ms ? 1000 * (double)run->tokens / (double)run->elapsed_ms : 0;
}

static plan_system ideal_system(ledger_policy policy) {
    return (plan_system){.policy = policy, .sync = {.streams = 1}};
}

static double fleet_speed(const plan_scenario *p) {
    double speed = 0;
    for (const sim_host *h = p->hosts; h < p->hosts + p->host_count; h++)
        speed += fmin(h->speed, h->stream_speed * h->capacity * p->work.group_size);
    return speed;
}

static void summarise(const plan_scenario *p, plan_outcome *o, bool pays_egress) {
    const wan_result *run = &o->run;
    double seconds = (double)run->elapsed_ms / 1000, bytes = 0;
    double egress_usd = 0;
    for (size_t i = 0; pays_egress && i < p->region_count; i++) {
        bytes += run->crossed_bytes[i];
        egress_usd += run->crossed_bytes[i] / 1e9 * p->usd_per_gb[i];
    }
    bytes += run->read_bytes;
    egress_usd +=
        (run->read_bytes * p->bucket_usd.read_gb + run->written_bytes * p->bucket_usd.written_gb) /
        1e9;
    const double bucket_usd =
        (run->reads * p->bucket_usd.million_reads + run->writes * p->bucket_usd.million_writes) /
            1e6 +
        run->stored_bytes / 1e9 * p->bucket_usd.stored_gb_month * seconds / MONTH_SECONDS;
    const double usd = p->usd_per_hour * seconds / 3600 + egress_usd + bucket_usd;
    const double steps = seconds > 0 ? (double)p->work.steps : NAN;
    o->join_bytes = run->join_bytes / steps;
    o->egress_usd = egress_usd / steps;
    o->uplink_bytes = run->uplink_bytes / steps;
    o->bucket_usd = bucket_usd / steps;
    o->usd = usd / steps;
    o->step_seconds = seconds / steps;
    o->tokens_per_second = tokens_per_second(run);
    o->capacity_share = o->tokens_per_second / fleet_speed(p);
    o->sync_seconds = run->syncs > 0 ? run->sync_ms / run->syncs / 1000 : NAN;
    o->egress_bytes = bytes / steps;
    o->tokens_per_usd = usd > 0 ? (double)run->tokens / usd : NAN;
}

spw_status plan_measure(const plan_scenario *scenario, const plan_system *system, plan_outcome *out,
                        spw_error *err) {
    TRY(simulate(scenario, system, LINKS_AS_GIVEN, &out->run, err));
    summarise(scenario, out, true);
    return SPW_OK;
}

/* The inputs for analysing one system. */
typedef struct {
    const plan_scenario *scenario;
    const plan_system *system;
    const plan_outcome *ideal;
} study;

static spw_status gap_at(const study *s, const plan_system *system, double mbit_per_second,
                         double *gap, spw_error *err) {
    wan_result run;
    TRY(simulate(s->scenario, system, mbit_per_second, &run, err));
    *gap = 1 - tokens_per_second(&run) / s->ideal->tokens_per_second;
    return SPW_OK;
}

static spw_status find_least_bandwidth(const study *s, plan_outcome *o, spw_error *err) {
    const plan_scenario *p = s->scenario;
    /* A link has to carry a version for each step, or one in lag + 1 if they can be skipped. */
    double low = (double)s->system->delta_bytes / s->ideal->step_seconds / PLAN_MEGABIT;
    low = fmax(1e-3, low / (s->system->sync.whole ? p->lag + 1 : 1));
    double high = PLAN_MOST_MBIT, gap;
    double close = p->work.groups < LARGE_BATCH ? FINE_SEARCH : COARSE_SEARCH;
    TRY(gap_at(s, s->system, high, &gap, err));
    o->least_mbit_per_second = NAN;
    if (gap >= PLAN_SMALL_GAP) {
        if (o->gap >= PLAN_SMALL_GAP)
            return SPW_OK;
        /* By chance, the links as given did better than the fastest. */
        high = 0;
        for (size_t i = 0; i < p->region_count; i++)
            high = fmax(high, p->regions[i].bandwidth / PLAN_MEGABIT);
    }
    while (high > close * low) {
        double middle = fmin(SEARCH_STRIDE * low, sqrt(low * high));
        TRY(gap_at(s, s->system, middle, &gap, err));
        *(gap < PLAN_SMALL_GAP ? &high : &low) = middle;
    }
    o->least_mbit_per_second = high;
    return SPW_OK;
}

static const char *longest_wait(const wan_result *run) {
    static const char *const names[WAN_LIMIT_COUNT] = {
        "extraction", "uplink", "link", "streams", "relay", "round-trips", "decoding", "bucket"};
    wan_limit longest = 0;
    for (wan_limit limit = 0; limit < WAN_LIMIT_COUNT; limit++)
        if (run->waited_ms[limit] > run->waited_ms[longest])
            longest = limit;
    return names[longest];
}

static spw_status find_bottleneck(const study *s, plan_outcome *o, spw_error *err) {
    const plan_scenario *p = s->scenario;
    const wan_sync *sync = &s->system->sync;
    double busy_ms = BUSY_TRAINER * 1000 * o->step_seconds, scheduling_gap = 0;
    bool is_hidden = o->gap < PLAN_SMALL_GAP;
    if (!is_hidden && s->system->policy != LEDGER_POLICY_DEFAULT) {
        plan_system alone = ideal_system(s->system->policy);
        TRY(gap_at(s, &alone, LINKS_IDEAL, &scheduling_gap, err));
    }
    if (isnan(o->step_seconds))
        o->bottleneck = "stalled";
    else if (fmax((double)(p->train_ms + (sync->stall_ms ? sync->stall_ms : sync->extract_ms)),
                  (double)sync->extract_ms) >= busy_ms)
        o->bottleneck = is_hidden ? "training" : "extraction";
    else if (is_hidden)
        o->bottleneck = "generation";
    else
        o->bottleneck = scheduling_gap > o->gap / 2 ? "scheduler" : longest_wait(&o->run);
    return SPW_OK;
}

typedef struct {
    const plan_scenario *scenario;
    plan_report *report;
} studies;

static spw_status measure_system(void *context, size_t index, unsigned worker, spw_error *err) {
    (void)worker;
    const studies *all = context;
    return plan_measure(all->scenario, &all->scenario->systems[index], &all->report->systems[index],
                        err);
}

static spw_status study_system(void *context, size_t index, unsigned worker, spw_error *err) {
    (void)worker;
    const studies *all = context;
    study s = {all->scenario, &all->scenario->systems[index], &all->report->ideal};
    plan_outcome *o = &all->report->systems[index];
    o->gap = 1 - o->tokens_per_second / s.ideal->tokens_per_second;
    TRY(find_bottleneck(&s, o, err));
    return find_least_bandwidth(&s, o, err);
}

/* False if the scenario has that change already, or cannot have it. */
static bool make_change(plan_change change, plan_scenario *p, plan_system *system) {
    if (change == PLAN_MORE_LAG)
        return p->lag++ + p->carry_steps < PLAN_MOST_LAG;
    const bool had_it = change == PLAN_IN_FLIGHT ? p->in_flight : system->sync.stall_ms != 0;
    p->in_flight |= change == PLAN_IN_FLIGHT;
    system->sync.stall_ms = change == PLAN_IN_FLIGHT ? system->sync.stall_ms : p->checksum_ms;
    return !had_it;
}

static spw_status try_change(void *context, size_t change, unsigned worker, spw_error *err) {
    (void)worker;
    const studies *all = context;
    plan_report *report = all->report;
    plan_scenario *p = malloc(sizeof *p);
    if (!p)
        return FAIL_MEMORY(err);
    *p = *all->scenario;
    plan_system *system = &p->systems[report->fastest];
    spw_status status = SPW_OK;
    if (make_change((plan_change)change, p, system)) {
        p->work.steps = (p->work.steps + p->lag) / (p->lag + 1) * (p->lag + 1);
        status = plan_measure(p, system, &report->changed[change], err);
        report->helps[change] =
            report->changed[change].tokens_per_second >
            (1 + PLAN_SMALL_GAP) * report->systems[report->fastest].tokens_per_second;
    }
    free(p);
    return status;
}

static void raise_ideal(const plan_scenario *p, plan_outcome *ideal, const wan_result *run) {
    if (tokens_per_second(run) <= ideal->tokens_per_second)
        return;
    ideal->run = (wan_result){.elapsed_ms = run->elapsed_ms, .tokens = run->tokens};
    summarise(p, ideal, false);
}

/* The ideal is the best of the systems' schedulers and the default, on an ideal network. A system
 * can still do better by chance, and whatever it does, an ideal network could do too. */
static spw_status find_ideal(const plan_scenario *p, plan_report *report, spw_error *err) {
    bool is_used[LEDGER_POLICY_COUNT] = {[LEDGER_POLICY_DEFAULT] = true};
    for (size_t i = 0; i < p->system_count; i++)
        is_used[p->systems[i].policy] = true;
    for (ledger_policy policy = 0; policy < LEDGER_POLICY_COUNT; policy++) {
        const plan_system ideal = ideal_system(policy);
        wan_result run = {0};
        if (is_used[policy])
            TRY(simulate(p, &ideal, LINKS_IDEAL, &run, err));
        raise_ideal(p, &report->ideal, &run);
    }
    if (report->ideal.tokens_per_second == 0)
        return FAIL(err, SPW_INVALID,
                    "the run stalls even on an ideal network: the actors are too slow for a "
                    "batch, or are preempted before they end a job");
    return SPW_OK;
}

static spw_status study_systems(const plan_scenario *p, plan_report *report, pool *workers,
                                spw_error *err) {
    studies all = {p, report};
    TRY(pool_run(workers, p->system_count, measure_system, &all, err));
    for (size_t i = 0; i < p->system_count; i++) {
        raise_ideal(p, &report->ideal, &report->systems[i].run);
        if (report->systems[i].tokens_per_second >=
            report->systems[report->fastest].tokens_per_second)
            report->fastest = i;
    }
    TRY(pool_run(workers, p->system_count, study_system, &all, err));
    return pool_run(workers, PLAN_CHANGE_COUNT, try_change, &all, err);
}

spw_status plan_run(const plan_scenario *scenario, plan_report *report, spw_error *err) {
    memset(report, 0, sizeof *report);
    TRY(find_ideal(scenario, report, err));
    pool *workers;
    TRY(pool_open(0, &workers, err));
    const spw_status status = study_systems(scenario, report, workers, err);
    pool_close(workers);
    return status;
}
