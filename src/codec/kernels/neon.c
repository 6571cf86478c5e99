/* The kernel for 64-bit Arm. */
#include "codec/kernels/loops.h"

#include <arm_neon.h>

/* One bit from each of 64 bytes that are all ones or all zeros. */
ALWAYS_INLINE uint64_t gather_bits(const uint8x16_t flags[4]) {
    const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t low = vpaddq_u8(vandq_u8(flags[0], weights), vandq_u8(flags[1], weights));
    uint8x16_t high = vpaddq_u8(vandq_u8(flags[2], weights), vandq_u8(flags[3], weights));
    uint8x16_t sums = vpaddq_u8(low, high);
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

/* A byte of ones for each of 16 elements that differs. */
ALWAYS_INLINE uint8x16_t different_bytes(const uint8_t *a, const uint8_t *b, unsigned width) {
    uint8x16_t parts[8];
    for (size_t i = 0; i < width; i++)
        parts[i] = veorq_u8(vld1q_u8(a + 16 * i), vld1q_u8(b + 16 * i));
    for (size_t left = width / 2; left; left /= 2)
        for (size_t i = 0; i < left; i++)
            parts[i] = vpmaxq_u8(parts[2 * i], parts[2 * i + 1]);
    return vtstq_u8(parts[0], parts[0]);
}

ALWAYS_INLINE uint64_t group_differences(const uint8_t *base, const uint8_t *next, unsigned width) {
    uint8x16_t flags[4];
    for (size_t i = 0; i < 4; i++)
        flags[i] = different_bytes(base + 16 * i * width, next + 16 * i * width, width);
    return gather_bits(flags);
}

/* The exponents of 16 elements. */
ALWAYS_INLINE uint8x16_t exponent_bytes(const uint8_t *data, const classifier *sorter,
                                        unsigned width) {
    /* Every exponent lies in an element's top two bytes. */
    uint8x16_t high, low = vdupq_n_u8(0);
    if (width == 1) {
        high = vld1q_u8(data);
    } else if (width == 2) {
        uint8x16x2_t bytes = vld2q_u8(data);
        high = bytes.val[1];
        low = bytes.val[0];
    } else {
        uint8x16x4_t bytes = vld4q_u8(data);
        high = bytes.val[3];
        low = bytes.val[2];
    }
    int left = 8 * ((int)width - 1) - sorter->exponent_shift;
    uint8x16_t shifted = vorrq_u8(vshlq_u8(high, vdupq_n_s8((int8_t)left)),
                                  vshlq_u8(low, vdupq_n_s8((int8_t)(left - 8))));
    return vandq_u8(shifted, vdupq_n_u8(sorter->exponent_mask));
}

ALWAYS_INLINE void group_planes(const uint8_t *base, const classifier *sorter, unsigned width,
                                uint64_t planes[CLASS_PLANES]) {
    uint8x16_t classes[4], flags[4];
    for (size_t i = 0; i < 4; i++) {
        uint8x16_t above = vqsubq_u8(exponent_bytes(base + 16 * i * width, sorter, width),
                                     vdupq_n_u8(sorter->lowest));
        classes[i] = vqtbl1q_u8(vld1q_u8(sorter->class_of),
                                vminq_u8(above, vdupq_n_u8(WINDOW_EXPONENTS - 1)));
    }
    for (unsigned plane = 0; plane < CLASS_PLANES; plane++) {
        for (size_t i = 0; i < 4; i++)
            flags[i] = vtstq_u8(classes[i], vdupq_n_u8((uint8_t)(1U << plane)));
        planes[plane] = gather_bits(flags);
    }
}

ALWAYS_INLINE unsigned count_at_most(const int16_t *counts, uint32_t rank) {
    const int16x8_t bound = vdupq_n_s16((int16_t)rank);
    uint16x8_t minus_counts =
        vaddq_u16(vcleq_s16(vld1q_s16(counts), bound), vcleq_s16(vld1q_s16(counts + 8), bound));
    return (uint16_t)-vaddvq_u16(minus_counts);
}

ALWAYS_INLINE uint32_t running_sums(const uint8_t counts[TILE_GROUPS],
                                    int16_t before[TILE_GROUPS]) {
    const uint16x8_t zero = vdupq_n_u16(0);
    uint16x8_t carried = zero;
    for (size_t at = 0; at < TILE_GROUPS; at += 8) {
        uint16x8_t own = vmovl_u8(vld1_u8(counts + at));
        uint16x8_t sums = vaddq_u16(own, vextq_u16(zero, own, 7));
        sums = vaddq_u16(sums, vextq_u16(zero, sums, 6));
        sums = vaddq_u16(sums, vextq_u16(zero, sums, 4));
        vst1q_s16(before + at, vreinterpretq_s16_u16(vaddq_u16(carried, vsubq_u16(sums, own))));
        carried = vaddq_u16(carried, vdupq_laneq_u16(sums, 7));
    }
    return vgetq_lane_u16(carried, 0);
}

const kernel kernel_neon = KERNEL_WITH(select_plainly);
