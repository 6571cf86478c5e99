/* Stands in for a GPU that batches continuously. Each live sequence gains `stream_speed` tokens a
 * second, or an equal share of `speed` if that is less. Times are on the scaled clock. */
#pragma once

#include "ledger/ledger.h"
#include "sim/sim.h"

typedef struct {
    const spw_job *job;
    double ends[SIM_MAX_GROUP]; /* the engine's position at the end of each sequence */
    double last_end, began_at;
    uint64_t tokens;
} task;

typedef struct {
    double speed, stream_speed;
    double position, advanced_at; /* the tokens that a sequence without end would have, and when */
    size_t group_size, count;
    task tasks[LEDGER_MAX_CAPACITY];
} engine;

void engine_open(engine *e);
void engine_start(engine *e, const spw_job *job, double now);
/* Its sequences gain nothing in that time. */
void engine_pause(engine *e, double began, double ended);
/* When the next sequence ends, or infinity. */
double engine_next_end(const engine *e);
/* Takes out one job that has ended by now. False if there is none. */
bool engine_take_ended(engine *e, double now, task *ended);
