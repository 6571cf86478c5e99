#include "unrelated.h"

#define INITIAL_DEVIATION 0.02F

/* SplitMix64. */
static uint64_t random_bits(uint64_t *state) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* The sum of four uniform numbers is close enough to normal. */
static uint16_t initial_weight(uint64_t bits) {
    const float mean = 2 * 0xFFFF, deviation = 0x10000 * 0.57735F;
    uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    float weight = ((float)sum - mean) * (INITIAL_DEVIATION / deviation);
    uint32_t pattern;
    memcpy(&pattern, &weight, sizeof pattern);
    return (uint16_t)((pattern + 0x7FFF + (pattern >> 16 & 1)) >> 16);
}

void unrelated_fill(replica *r, unrelated_kind kind) {
    const manifest *m = manifest_of(r);
    uint64_t state = 0;
    for (size_t t = 0; t < m->tensor_count; t++) {
        uint16_t *weights = elements_of(r, t);
        for (size_t i = 0, length = tensor_length(&m->tensors[t]); i < length; i++) {
            uint64_t bits = random_bits(&state);
            weights[i] = kind == RANDOM_BITS ? (uint16_t)bits : initial_weight(bits);
        }
    }
    MUST(digest_model(&r->weights, r->codec.workers, NULL, &r->digest, &err));
}
