/* Seeded random numbers (SplitMix64). */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t state;
} rng;

static inline uint64_t random_u64(rng *r) {
    uint64_t z = r->state += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
}

/* An independent stream for each key, so that draws from one do not shift those of another. */
static inline rng random_fork(rng from, uint64_t key) {
    rng mixed = {random_u64(&from) ^ key};
    return (rng){random_u64(&mixed)};
}

/* Both ends are included. */
static inline uint32_t random_between(rng *r, uint32_t low, uint32_t high) {
    return low + (uint32_t)(random_u64(r) % ((uint64_t)high - low + 1));
}

/* Uniform between 0 and 1, both excluded. */
static inline double random_unit(rng *r) {
    return ((double)(random_u64(r) >> 12) + 0.5) * 0x1p-52;
}

static inline bool random_chance(rng *r, double chance) {
    return chance > 0 && random_unit(r) < chance;
}

static inline double random_normal(rng *r) {
    double radius = sqrt(-2 * log(random_unit(r)));
    return radius * cos(2 * M_PI * random_unit(r));
}
