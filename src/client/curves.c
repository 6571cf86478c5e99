#include "client/curves.h"

/* Dividing first keeps the mean of finite values finite. */
static double mean_with(double mean, uint64_t count, double value) {
    return mean - mean / (double)(count + 1) + value / (double)(count + 1);
}

static void halve(curve *c) {
    c->count /= 2;
    for (size_t i = 0; i < c->count; i++) {
        const curve_point first = c->points[2 * i], second = c->points[2 * i + 1];
        c->points[i] = (curve_point){second.step, mean_with(first.value, 1, second.value)};
    }
    c->values_in_last = (uint64_t)1 << ++c->halvings;
}

void curves_add(trainer_curves *all, spw_curve kind, curve_point point) {
    curve *c = &all->of[kind];
    for (; c->count && c->points[c->count - 1].step >= point.step; c->count--)
        c->values_in_last = (uint64_t)1 << c->halvings;
    if (c->count && c->values_in_last < (uint64_t)1 << c->halvings) {
        curve_point *last = &c->points[c->count - 1];
        *last = (curve_point){point.step, mean_with(last->value, c->values_in_last++, point.value)};
    } else {
        if (c->count == MAX_CURVE_POINTS)
            halve(c);
        c->points[c->count++] = point;
        c->values_in_last = 1;
    }
    c->latest = point;
    c->is_told = false;
}

void curves_set_scoring(trainer_curves *all, bool scoring) {
    all->scoring = scoring;
}

void curves_on_up(trainer_curves *all) {
    all->scoring_told = false;
    for (size_t i = 0; i < CURVE_KINDS; i++)
        all->of[i].is_told = false;
}

void curves_tick(trainer_curves *all, conn *hub) {
    if (!(conn_features(hub) & FEATURE_CURVES))
        return;
    if (all->scoring != all->scoring_told)
        conn_send(hub, &(message){MSG_SCORING, .scoring = all->scoring});
    all->scoring_told = all->scoring;
    /* Waiting for an idle link sends many new points, as after a resume, in few messages. */
    for (spw_curve kind = 0; kind < CURVE_KINDS && !conn_backlog(hub); kind++) {
        curve *c = &all->of[kind];
        if (c->count && !c->is_told)
            conn_send(hub, &(message){MSG_CURVE, .curve = {kind, c->latest, c->points, c->count}});
        c->is_told = true;
    }
}
