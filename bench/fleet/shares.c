/* Prints the share of the engines' capacity that each system of a scenario uses, one a line.
 * `sparrow plan` gives the same figures, but spends most of its time on other questions. */
#include "sim/plan.h"

#include <stdio.h>

int main(int argc, char **argv) {
    const bool fills_gradually = argc == 3 && strcmp(argv[2], "gradual") == 0;
    if (argc != 2 && !fills_gradually) {
        fputs("usage: bench_shares SCENARIO [gradual]\n", stderr);
        return 2;
    }
    plan_scenario *scenario = NULL;
    spw_error err;
    spw_status status = plan_load(argv[1], &scenario, &err);
    if (status == SPW_OK)
        scenario->fills_gradually = fills_gradually;
    for (size_t i = 0; status == SPW_OK && i < scenario->system_count; i++) {
        plan_outcome outcome;
        status = plan_measure(scenario, &scenario->systems[i], &outcome, &err);
        if (status == SPW_OK)
            printf("%.6f\n", outcome.capacity_share);
    }
    plan_free(scenario);
    if (status != SPW_OK)
        fprintf(stderr, "%s\n", err.message);
    return status != SPW_OK;
}
