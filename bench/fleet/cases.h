/* The workloads on which every policy is run. */
#pragma once

#include "sim/sim.h"

#define FLEET_HOSTS 8
#define FLEET_STEPS 50

typedef enum {
    ENGINES_NARROW,
    ENGINES_WIDE,
    ENGINE_KINDS
} engine_kind;

typedef enum {
    CASE_UNIFORM,
    CASE_MIXED,
    CASE_SLOWDOWN,
    CASE_THIN_LINK,
    CASE_QUARTER_LOST,
    CASE_PREEMPTION,
    CASE_COUNT
} fleet_case;

/* It points into itself, so do not copy it. */
typedef struct {
    sim_scenario scenario;
    sim_host hosts[FLEET_HOSTS];
    sim_incident incidents[FLEET_STEPS];
} fleet;

void fleet_init(fleet *f, engine_kind engines, fleet_case which, uint64_t seed);
const char *engine_name(engine_kind engines);
const char *case_name(fleet_case which);
