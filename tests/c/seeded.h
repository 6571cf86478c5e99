/* Random numbers that are the same on every run and machine: SplitMix64. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t state;
} seeded;

static inline uint64_t seeded_next(seeded *random) {
    uint64_t mixed = random->state += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
    return mixed ^ mixed >> 31;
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
