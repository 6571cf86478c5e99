/* The kernel for x86-64 with AVX2 and BMI2. */
#include "codec/kernels/loops.h"

#include <immintrin.h>

ALWAYS_INLINE __m256i load(const void *data, size_t index) {
    return _mm256_loadu_si256((const __m256i *)data + index);
}

ALWAYS_INLINE uint64_t top_bits(__m256i low, __m256i high) {
    return (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)(uint32_t)_mm256_movemask_epi8(high)
                                                     << 32;
}

/* Packing works within each half of a register, so its results need putting back in order. */
ALWAYS_INLINE __m256i order_after_one_pack(__m256i packed) {
    return _mm256_permute4x64_epi64(packed, 0xD8);
}

ALWAYS_INLINE __m256i order_after_two_packs(__m256i packed) {
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* A byte of ones for each of 32 elements that is the same. */
ALWAYS_INLINE __m256i equal_bytes(const uint8_t *a, const uint8_t *b, unsigned width) {
    if (width == 1)
        return _mm256_cmpeq_epi8(load(a, 0), load(b, 0));
    if (width == 2)
        return order_after_one_pack(_mm256_packs_epi16(_mm256_cmpeq_epi16(load(a, 0), load(b, 0)),
                                                       _mm256_cmpeq_epi16(load(a, 1), load(b, 1))));
    __m256i equal[4];
    for (size_t i = 0; i < 4; i++)
        equal[i] = _mm256_cmpeq_epi32(load(a, i), load(b, i));
    return order_after_two_packs(_mm256_packs_epi16(_mm256_packs_epi32(equal[0], equal[1]),
                                                    _mm256_packs_epi32(equal[2], equal[3])));
}

ALWAYS_INLINE uint64_t group_differences(const uint8_t *base, const uint8_t *next, unsigned width) {
    const size_t half = (size_t)32 * width;
    if (width < 8)
        return ~top_bits(equal_bytes(base, next, width),
                         equal_bytes(base + half, next + half, width));
    uint64_t equal = 0;
    for (size_t i = 0; i < 16; i++) {
        __m256i four = _mm256_cmpeq_epi64(load(base, i), load(next, i));
        equal |= (uint64_t)_mm256_movemask_pd(_mm256_castsi256_pd(four)) << 4 * i;
    }
    return ~equal;
}

/* The exponents of 32 elements, a byte each. */
ALWAYS_INLINE __m256i exponent_bytes(const uint8_t *data, const classifier *sorter,
                                     unsigned width) {
    if (width == 1)
        return _mm256_and_si256(
            _mm256_srl_epi16(load(data, 0), _mm_cvtsi32_si128(sorter->exponent_shift)),
            _mm256_set1_epi8((char)sorter->exponent_mask));
    __m256i wide[4];
    if (width == 2) {
        /* A multiplication shifts by a variable amount without the shuffle unit. */
        const __m256i field = _mm256_set1_epi16(0x7FFF);
        const __m256i scale = _mm256_set1_epi16((short)(1 << (16 - sorter->exponent_shift)));
        for (size_t i = 0; i < 2; i++)
            wide[i] = _mm256_mulhi_epu16(_mm256_and_si256(load(data, i), field), scale);
        return order_after_one_pack(_mm256_packus_epi16(wide[0], wide[1]));
    }
    for (size_t i = 0; i < 4; i++)
        wide[i] = _mm256_srli_epi32(_mm256_slli_epi32(load(data, i), 1), 24);
    return order_after_two_packs(_mm256_packus_epi16(_mm256_packus_epi32(wide[0], wide[1]),
                                                     _mm256_packus_epi32(wide[2], wide[3])));
}

ALWAYS_INLINE void group_planes(const uint8_t *base, const classifier *sorter, unsigned width,
                                uint64_t planes[CLASS_PLANES]) {
    /* The class sits in a byte's top bits, where movemask reads. */
    const __m256i table = _mm256_slli_epi16(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)sorter->class_of)),
        8 - CLASS_PLANES);
    __m256i classes[2];
    for (size_t half = 0; half < 2; half++) {
        __m256i above = _mm256_subs_epu8(exponent_bytes(base + half * 32 * width, sorter, width),
                                         _mm256_set1_epi8((char)sorter->lowest));
        classes[half] = _mm256_shuffle_epi8(
            table, _mm256_min_epu8(above, _mm256_set1_epi8(WINDOW_EXPONENTS - 1)));
    }
    for (int plane = CLASS_PLANES - 1; plane >= 0; plane--) {
        planes[plane] = top_bits(classes[0], classes[1]);
        classes[0] = _mm256_add_epi8(classes[0], classes[0]);
        classes[1] = _mm256_add_epi8(classes[1], classes[1]);
    }
}

ALWAYS_INLINE unsigned count_at_most(const int16_t *counts, uint32_t rank) {
    __m256i above = _mm256_cmpgt_epi16(load(counts, 0), _mm256_set1_epi16((short)rank));
    return _tzcnt_u32((uint32_t)_mm256_movemask_epi8(above)) / 2;
}

ALWAYS_INLINE uint32_t running_sums(const uint8_t counts[TILE_GROUPS],
                                    int16_t before[TILE_GROUPS]) {
    const __m256i last_of_half = _mm256_set1_epi16(0x0F0E);
    __m256i carried = _mm256_setzero_si256();
    for (size_t i = 0; i < TILE_GROUPS / 16; i++) {
        __m256i own = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)counts + i));
        __m256i sums = _mm256_add_epi16(own, _mm256_slli_si256(own, 2));
        sums = _mm256_add_epi16(sums, _mm256_slli_si256(sums, 4));
        sums = _mm256_add_epi16(sums, _mm256_slli_si256(sums, 8));
        __m256i halves = _mm256_shuffle_epi8(sums, last_of_half);
        __m256i swapped = _mm256_permute2x128_si256(halves, halves, 0x01);
        sums = _mm256_add_epi16(sums, _mm256_blend_epi32(_mm256_setzero_si256(), swapped, 0xF0));
        _mm256_storeu_si256((__m256i *)before + i,
                            _mm256_add_epi16(carried, _mm256_sub_epi16(sums, own)));
        carried = _mm256_add_epi16(carried, _mm256_add_epi16(halves, swapped));
    }
    return (uint16_t)_mm256_extract_epi16(carried, 0);
}

ALWAYS_INLINE unsigned nth_bit_by_pdep(uint64_t bits, unsigned rank) {
    return (unsigned)_tzcnt_u64(_pdep_u64((uint64_t)1 << rank, bits));
}

static size_t select_by_pdep(tile_index *index, parsed_changes *changes, uint32_t first,
                             uint32_t *positions, uint32_t *differences) {
    return select_with(nth_bit_by_pdep, index, changes, first, positions, differences);
}

const kernel kernel_avx2 = KERNEL_WITH(select_by_pdep);
const kernel kernel_avx2_no_pdep = KERNEL_WITH(select_plainly);
