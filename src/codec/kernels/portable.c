/* The kernel in plain C. */
#include "codec/kernels/loops.h"

/* Gathers bit `bit` of each of 64 bytes, eight at a time: the product lines them up in its top
 * byte. */
ALWAYS_INLINE uint64_t gather_bits(const uint8_t bytes[GROUP_ELEMENTS], unsigned bit) {
    uint64_t bits = 0;
    for (unsigned i = 0; i < 8; i++) {
        uint64_t eight = element_load(bytes, i, 8) >> bit & 0x0101010101010101;
        bits |= (eight * 0x0102040810204080 >> 56) << 8 * i;
    }
    return bits;
}

ALWAYS_INLINE uint64_t group_differences(const uint8_t *base, const uint8_t *next, unsigned width) {
    uint8_t differs[GROUP_ELEMENTS];
    for (size_t i = 0; i < GROUP_ELEMENTS; i++)
        differs[i] = element_load(base, i, width) != element_load(next, i, width);
    return gather_bits(differs, 0);
}

ALWAYS_INLINE void group_planes(const uint8_t *base, const classifier *sorter, unsigned width,
                                uint64_t planes[CLASS_PLANES]) {
    uint8_t classes[GROUP_ELEMENTS];
    for (size_t i = 0; i < GROUP_ELEMENTS; i++) {
        uint8_t exponent = (uint8_t)(element_load(base, i, width) >> sorter->exponent_shift) &
                           sorter->exponent_mask;
        uint8_t above = exponent > sorter->lowest ? exponent - sorter->lowest : 0;
        classes[i] = above < WINDOW_EXPONENTS ? above : WINDOW_EXPONENTS - 1;
    }
    for (size_t i = 0; i < GROUP_ELEMENTS; i++)
        classes[i] = sorter->class_of[classes[i]];
    for (unsigned plane = 0; plane < CLASS_PLANES; plane++)
        planes[plane] = gather_bits(classes, plane);
}

ALWAYS_INLINE unsigned count_at_most(const int16_t *counts, uint32_t rank) {
    unsigned count = 0;
    for (size_t i = 0; i < 16; i++)
        count += counts[i] <= (int16_t)rank;
    return count;
}

ALWAYS_INLINE uint32_t running_sums(const uint8_t counts[TILE_GROUPS],
                                    int16_t before[TILE_GROUPS]) {
    uint32_t sum = 0;
    for (size_t group = 0; group < TILE_GROUPS; group++) {
        before[group] = (int16_t)sum;
        sum += counts[group];
    }
    return sum;
}

const kernel kernel_portable = KERNEL_WITH(select_plainly);
