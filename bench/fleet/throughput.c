/* Measures what the ledger costs with a large fleet, inside a simulated run. */
#include "sim/sim.h"

#include <stdio.h>
#include <time.h>

#define HOSTS 1000

static double ledger_s, slowest_s;
static uint64_t events;

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static spw_status timed_step(ledger *l, const ledger_event *event, int64_t now, ledger_outcome *out,
                             spw_error *err) {
    double start = cpu_seconds();
    spw_status status = ledger_step(l, event, now, out, err);
    double spent = cpu_seconds() - start;
    ledger_s += spent;
    slowest_s = spent > slowest_s ? spent : slowest_s;
    events++;
    return status;
}

int main(void) {
    static sim_host hosts[HOSTS];
    for (size_t i = 0; i < HOSTS; i++)
        hosts[i] = (sim_host){1500 + (double)i, 500, 8, 100 * MIB, 25};
    sim_scenario scenario = {.work = {.steps = 4,
                                      .groups = 33334,
                                      .group_size = 1,
                                      .median_tokens = 500,
                                      .sigma = 0.8,
                                      .most_tokens = 4096},
                             .options = {.in_flight = true},
                             .lag = 1,
                             .train_ms = 1000,
                             .heartbeat_ms = 3000,
                             .commit_ms = 2,
                             .stall_ms = 600000,
                             .delta_bytes = 70 * MIB,
                             .hosts = hosts,
                             .host_count = HOSTS,
                             .step = timed_step};
    sim_result result = {0};
    spw_error err;
    if (sim_run(&scenario, &result, &err) != SPW_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    double results = (double)result.verdicts[LEDGER_ACCEPTED];
    double simulated_s = (double)result.elapsed_ms / 1000;
    printf("\nMeasured: %d actors, 100,000 jobs held, %.0f results a simulated second.\n"
           "The ledger takes %.1f%% of a core: %.1f us an event, %.1f ms for the slowest.\n"
           "The whole simulation of %.0f results took %.1f s.\n",
           HOSTS, results / simulated_s, 100 * ledger_s / simulated_s,
           1e6 * ledger_s / (double)events, 1e3 * slowest_s, results, cpu_seconds());
    return 0;
}
