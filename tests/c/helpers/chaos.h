/* Random scenarios that are small enough to read and hostile enough to find faults. */
#pragma once

#include "sim/sim.h"

/* A small run with random settings and many faults. It points into itself, so do not copy it. */
typedef struct {
    sim_scenario scenario;
    sim_host hosts[5];
    sim_link links[5];
    sim_incident incidents[12];
} sim_chaos;

void sim_chaos_init(sim_chaos *chaos, uint64_t seed);
