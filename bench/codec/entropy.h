/* How much information a step holds for a coder that looks only at the base's exponent. */
#pragma once

#include "pair.h"

typedef struct {
    uint64_t elements, changed;
    /* The empirical entropy of new minus old bit pattern, zero included, given the base's
     * exponent, pooled over the model and summed over its elements. It is no bound on a coder that
     * also adapts to each tensor or block. */
    double bits;
} step_entropy;

step_entropy entropy_measure(const pair *versions);
