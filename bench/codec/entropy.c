#include "entropy.h"

#include <math.h>
#include <stdlib.h>

#define EXPONENTS 256
#define DIFFERENCES 65536
#define MANTISSA_BITS 7

step_entropy entropy_measure(const pair *versions) {
    uint64_t (*counts)[EXPONENTS] = calloc(DIFFERENCES, sizeof *counts);
    if (!counts)
        die("out of memory");
    const manifest *m = manifest_of(&versions->base);
    for (size_t t = 0; t < m->tensor_count; t++) {
        const uint16_t *base = elements_of(&versions->base, t);
        const uint16_t *next = elements_of(&versions->next, t);
        for (size_t i = 0, length = tensor_length(&m->tensors[t]); i < length; i++)
            counts[(uint16_t)(next[i] - base[i])][(base[i] >> MANTISSA_BITS) % EXPONENTS]++;
    }

    uint64_t totals[EXPONENTS] = {0};
    for (size_t difference = 0; difference < DIFFERENCES; difference++)
        for (size_t exponent = 0; exponent < EXPONENTS; exponent++)
            totals[exponent] += counts[difference][exponent];

    step_entropy step = {0};
    for (size_t difference = 0; difference < DIFFERENCES; difference++) {
        for (size_t exponent = 0; exponent < EXPONENTS; exponent++) {
            uint64_t count = counts[difference][exponent];
            if (!count)
                continue;
            step.elements += count;
            step.changed += difference ? count : 0;
            step.bits += (double)count * log2((double)totals[exponent] / (double)count);
        }
    }
    free(counts);
    return step;
}
