/* A simulated run as lines of text, for reading after a check has failed. */
#pragma once

#include "base/log.h"
#include "sim/sim.h"

/* Has the scenario write its trace there. One scenario at a time can be traced. */
void sim_trace_to(sim_scenario *scenario, logger to);
