/* Random numbers that are the same on every run and machine, from the simulator's generator. */
#pragma once

#include "sim/random.h"

#include <stddef.h>

typedef rng seeded;

static inline uint64_t seeded_next(seeded *random) {
    return random_u64(random);
}

static inline uint64_t seeded_below(seeded *random, uint64_t bound) {
    return seeded_next(random) % bound;
}

/* From 0 up to 1. */
static inline double seeded_fraction(seeded *random) {
    return (double)(seeded_next(random) >> 11) * 0x1p-53;
}

static inline void seeded_fill(seeded *random, uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)seeded_next(random);
}
