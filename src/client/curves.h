/* What a trainer tells the hub's status: its curves, and whether it waits for rewards. The hub
 * stores none of it, so each connection gets it all again. All calls need the loop's lock. */
#pragma once

#include "net/conn.h"

/* Each point is the mean of up to 2^halvings values, so that a run of any length fits. */
typedef struct {
    curve_point points[MAX_CURVE_POINTS], latest;
    size_t count;
    unsigned halvings;
    uint64_t values_in_last;
    bool is_told;
} curve;

/* All zeros has nothing to tell. */
typedef struct {
    curve of[CURVE_KINDS];
    bool scoring, scoring_told;
} trainer_curves;

void curves_add(trainer_curves *all, spw_curve kind, curve_point point);
void curves_set_scoring(trainer_curves *all, bool scoring);
void curves_on_up(trainer_curves *all);
void curves_tick(trainer_curves *all, conn *hub);
