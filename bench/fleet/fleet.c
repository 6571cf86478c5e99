/* Runs every policy on the same simulated workloads, and prints the tables of
 * docs/internals/scheduling.md. */
#include "cases.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define SEEDS 20
#define LARGER_BATCH 4

typedef struct {
    engine_kind engines;
    bool in_flight;
    fleet_case which;
} setting;

/* All but `elapsed_s` are means over the seeds. */
typedef struct {
    double elapsed_s[SEEDS];
    double mean_s, bound_s, idle, draining, wasted;
    double lengths[FLEET_STEPS];
} measurement;

static measurement measure(setting s, ledger_policy policy, uint32_t batch_scale) {
    measurement m = {0};
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        fleet f;
        fleet_init(&f, s.engines, s.which, seed);
        f.scenario.options = (ledger_options){.policy = policy, .in_flight = s.in_flight};
        f.scenario.work.groups *= batch_scale;
        double lengths[FLEET_STEPS];
        sim_result result = {.mean_lengths = lengths};
        spw_error err;
        if (sim_run(&f.scenario, &result, &err) != SPW_OK) {
            fprintf(stderr, "%s, %s: %s\n", case_name(s.which), ledger_policy_name(policy),
                    err.message);
            exit(1);
        }
        m.elapsed_s[seed] = (double)result.elapsed_ms / 1000;
        m.mean_s += m.elapsed_s[seed] / SEEDS;
        m.bound_s += fmax(result.work_bound_ms, result.chain_bound_ms) / 1000 / SEEDS;
        m.idle += result.idle_share / SEEDS;
        m.draining += result.draining_share / SEEDS;
        m.wasted += result.wasted_share / SEEDS;
        for (size_t step = 0; step < FLEET_STEPS; step++)
            m.lengths[step] += lengths[step] / SEEDS;
    }
    return m;
}

static double over_bound(const measurement *m) {
    return m->mean_s / m->bound_s - 1;
}

/* Seed by seed, since the policies meet the same rollouts. Within two standard errors is a tie. */
static const char *standing(const measurement *ours, const measurement *theirs) {
    double lead = theirs->mean_s - ours->mean_s, squares = 0;
    for (size_t seed = 0; seed < SEEDS; seed++)
        squares += pow(theirs->elapsed_s[seed] - ours->elapsed_s[seed] - lead, 2);
    double margin = 2 * sqrt(squares / (SEEDS - 1) / SEEDS);
    return lead > margin ? "ahead" : lead < -margin ? "BEHIND" : "tied";
}

static measurement print_case(setting s) {
    measurement by_policy[LEDGER_POLICY_COUNT];
    for (size_t policy = 0; policy < LEDGER_POLICY_COUNT; policy++)
        by_policy[policy] = measure(s, (ledger_policy)policy, 1);
    const measurement *ours = &by_policy[LEDGER_POLICY_DEFAULT], *rival = &by_policy[1];
    printf("| %s | %.1f s |", case_name(s.which), ours->bound_s / FLEET_STEPS);
    for (size_t policy = 0; policy < LEDGER_POLICY_COUNT; policy++) {
        printf(" %+.1f%% |", 100 * over_bound(&by_policy[policy]));
        if (policy != LEDGER_POLICY_DEFAULT && by_policy[policy].mean_s < rival->mean_s)
            rival = &by_policy[policy];
    }
    measurement larger = measure(s, LEDGER_POLICY_DEFAULT, LARGER_BATCH);
    printf(" %+.0f%% | %.0f%% | %.0f%% | %+.1f%% |\n",
           100 * (by_policy[LEDGER_POLICY_EVEN].mean_s / ours->mean_s - 1), 100 * ours->idle,
           100 * ours->draining, 100 * over_bound(&larger));
    fflush(stdout);
    if (strcmp(standing(ours, rival), "ahead") != 0)
        fprintf(stderr, "%s: %s against the best baseline\n", case_name(s.which),
                standing(ours, rival));
    return *ours;
}

static void print_bias(setting s, const measurement *disturbed, const measurement *calm) {
    double sum = 0, calm_sum = 0, worst = 0;
    for (size_t step = 0; step < FLEET_STEPS; step++) {
        double bias = disturbed->lengths[step] / calm->lengths[step] - 1;
        worst = fabs(bias) > fabs(worst) ? bias : worst;
        sum += disturbed->lengths[step];
        calm_sum += calm->lengths[step];
    }
    printf("| %s, %s | %s | %+.2f%% | %+.2f%% | %.2f%% |\n", engine_name(s.engines),
           s.in_flight ? "in flight" : "draining", case_name(s.which), 100 * (sum / calm_sum - 1),
           100 * worst, 100 * disturbed->wasted);
}

int main(void) {
    static measurement ours[ENGINE_KINDS][2][CASE_COUNT];
    printf("Simulated: time above the lower bound, over %d seeds.\n", SEEDS);
    for (engine_kind engines = 0; engines < ENGINE_KINDS; engines++) {
        for (int in_flight = 0; in_flight < 2; in_flight++) {
            printf("\n**%s engines, %s**\n\n"
                   "| Case | Bound a step | default | paper | paper-code | even "
                   "| Gain over even | Idle | Idle draining | default, 4x batch |\n"
                   "|---|---|---|---|---|---|---|---|---|---|\n",
                   engine_name(engines), in_flight ? "activating in flight" : "draining");
            for (fleet_case which = 0; which < CASE_COUNT; which++)
                ours[engines][in_flight][which] = print_case((setting){engines, in_flight, which});
        }
    }
    printf("\n**Mean rollout length against an undisturbed run**\n\n"
           "| Engines | Case | Overall | Worst step | Fleet time wasted |\n"
           "|---|---|---|---|---|\n");
    for (engine_kind engines = 0; engines < ENGINE_KINDS; engines++)
        for (int in_flight = 0; in_flight < 2; in_flight++)
            for (fleet_case which = CASE_QUARTER_LOST; which <= CASE_PREEMPTION; which++)
                print_bias((setting){engines, in_flight, which}, &ours[engines][in_flight][which],
                           &ours[engines][in_flight][CASE_UNIFORM]);
    return 0;
}
