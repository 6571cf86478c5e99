/* The kernel for x86-64 with AVX-512. Its scans only store masks, which are then listed, counted
 * and searched many at a time. */
#include "codec/kernels/class_codes.h"
#include "codec/kernels/planes.h"
#include "codec/kernels/ranks.h"

#include <immintrin.h>

#define ALL_OF_GROUP UINT64_MAX
#define WORD_LANES 32

ALWAYS_INLINE __m512i counting_bytes(void) {
    return _mm512_set_epi64(0x3F3E3D3C3B3A3938, 0x3736353433323130, 0x2F2E2D2C2B2A2928,
                            0x2726252423222120, 0x1F1E1D1C1B1A1918, 0x1716151413121110,
                            0x0F0E0D0C0B0A0908, 0x0706050403020100);
}

ALWAYS_INLINE __m512i counting_words(void) {
    return _mm512_cvtepu8_epi16(_mm512_castsi512_si256(counting_bytes()));
}

ALWAYS_INLINE uint64_t lowest_bits(size_t count) {
    return _bzhi_u64(UINT64_MAX, (unsigned)min_u64(count, 64));
}

/* The index is eight rows of 32 groups, and each column is eight groups that follow each other. So
 * running sums go from row to row, and a search needs no lookup across vectors. */
#define ROWS 8

ALWAYS_INLINE size_t slot_of_group(size_t group) {
    return (uint8_t)((uint8_t)group << 5 | (uint8_t)group >> 3);
}

/* ---- Scanning -------------------------------------------------------------------------------- */

/* One of a group's `width` vectors. Elements that are not `present` are not read, and are zero. */
ALWAYS_INLINE __m512i load_part(const uint8_t *group, size_t part, unsigned width,
                                uint64_t present) {
    const uint8_t *at = group + 64 * part;
    if (__builtin_constant_p(present) && present == ALL_OF_GROUP)
        return _mm512_loadu_si512(at);
    present >>= part * 64 / width;
    return width == 1   ? _mm512_maskz_loadu_epi8(present, at)
           : width == 2 ? _mm512_maskz_loadu_epi16((__mmask32)present, at)
           : width == 4 ? _mm512_maskz_loadu_epi32((__mmask16)present, at)
                        : _mm512_maskz_loadu_epi64((__mmask8)present, at);
}

/* Sets bit i of `*out` if element i differs. Each vector's mask goes straight to memory. */
ALWAYS_INLINE void compare_group(const uint8_t *base, const uint8_t *next, unsigned width,
                                 uint64_t present, uint64_t *out) {
#pragma GCC unroll 8
    for (size_t part = 0; part < width; part++) {
        const __m512i a = load_part(base, part, width, present),
                      b = load_part(next, part, width, present);
        element_store((uint8_t *)out, part, 8 / width,
                      width == 1   ? _mm512_cmpneq_epi8_mask(a, b)
                      : width == 2 ? _mm512_cmpneq_epi16_mask(a, b)
                      : width == 4 ? _mm512_cmpneq_epi32_mask(a, b)
                                   : _mm512_cmpneq_epi64_mask(a, b));
    }
}

/* Packs the 16-bit words that have a bit set, and then lists four of those at once. */
static size_t list_tile(const uint64_t *bitmap, size_t groups, uint32_t first, uint32_t *out) {
    uint16_t words[4 * TILE_GROUPS + WORD_LANES], places[4 * TILE_GROUPS + WORD_LANES];
    size_t count = 0;
    __m512i place = _mm512_slli_epi16(counting_words(), 4);
    for (size_t at = 0; at < groups; at += 8) {
        const __m512i some =
            _mm512_maskz_loadu_epi64((__mmask8)lowest_bits(groups - at), bitmap + at);
        const __mmask32 nonzero = _mm512_test_epi16_mask(some, some);
        _mm512_storeu_si512(words + count, _mm512_mask_compress_epi16(some, nonzero, some));
        _mm512_storeu_si512(places + count, _mm512_mask_compress_epi16(place, nonzero, place));
        count += (size_t)__builtin_popcount(nonzero);
        place = _mm512_add_epi16(place, _mm512_set1_epi16(8 * GROUP_ELEMENTS));
    }
    memset(words + count, 0, sizeof(uint64_t));
    memset(places + count, 0, sizeof(uint64_t));
    size_t listed = 0;
    for (size_t at = 0; at < count; at += 4) {
        const uint64_t bits = element_load((const uint8_t *)(words + at), 0, 8);
        const __m512i starts = _mm512_zextsi128_si512(_mm_add_epi32(
            _mm_cvtepu16_epi32(_mm_loadu_si64(places + at)), _mm_set1_epi32((int)first)));
        __m512i set = _mm512_mask_compress_epi8(counting_bytes(), bits, counting_bytes());
        const size_t end = listed + (size_t)__builtin_popcountll(bits);
        do {
            const __m512i bit = _mm512_cvtepu8_epi32(_mm512_castsi512_si128(set));
            _mm512_storeu_si512(
                out + listed,
                _mm512_add_epi32(_mm512_permutexvar_epi32(_mm512_srli_epi32(bit, 4), starts),
                                 _mm512_and_si512(bit, _mm512_set1_epi32(15))));
            set = _mm512_alignr_epi32(set, set, 4);
            listed += 16;
        } while (listed < end);
        listed = end;
    }
    return listed;
}

static size_t list_set_bits(const uint64_t *bitmap, size_t words, uint32_t *positions) {
    size_t count = 0;
    for (size_t at = 0; at < words; at += TILE_GROUPS)
        count += list_tile(bitmap + at, min_u64(TILE_GROUPS, words - at),
                           (uint32_t)at * GROUP_ELEMENTS, positions + count);
    return count;
}

typedef struct {
    __m512i shift, mask, lowest, class_of;
} vector_sorter;

/* The exponents of 64 elements, a byte each. */
ALWAYS_INLINE __m512i exponent_bytes(const uint8_t *group, const vector_sorter *sorter,
                                     unsigned width, uint64_t present) {
    __m512i parts[4];
    for (size_t i = 0; i < width; i++)
        parts[i] = _mm512_srlv_epi32(load_part(group, i, width, present), sorter->shift);
    const __m512i even = _mm512_add_epi8(counting_bytes(), counting_bytes());
    for (size_t left = width / 2; left; left /= 2)
        for (size_t i = 0; i < left; i++)
            parts[i] = _mm512_permutex2var_epi8(parts[2 * i], even, parts[2 * i + 1]);
    return _mm512_and_si512(parts[0], sorter->mask);
}

ALWAYS_INLINE void classify_group(const uint8_t *base, const vector_sorter *sorter, unsigned width,
                                  uint64_t present, tile_index *index, size_t slot) {
    const __m512i above =
        _mm512_subs_epu8(exponent_bytes(base, sorter, width, present), sorter->lowest);
    __m512i classes = _mm512_shuffle_epi8(
        sorter->class_of, _mm512_min_epu8(above, _mm512_set1_epi8(WINDOW_EXPONENTS - 1)));
    index->planes[2][slot] = _mm512_movepi8_mask(classes);
    index->planes[1][slot] = _mm512_test_epi8_mask(classes, _mm512_set1_epi8(0x40));
    index->planes[0][slot] = _mm512_test_epi8_mask(classes, _mm512_set1_epi8(0x20));
}

/* How many elements of each class the groups of a row have. */
ALWAYS_INLINE void count_row(const tile_index *index, size_t row, __m512i counts[CLASS_LIMIT]) {
    __m512i low = _mm512_setzero_si512();
    for (size_t class = 0; class < CLASS_LIMIT; class++)
        counts[class] = low;
#pragma GCC unroll 4
    for (size_t slot = row * WORD_LANES; slot < (row + 1) * WORD_LANES; slot += 8) {
        low = _mm512_load_si512(index->planes[0] + slot);
        const __m512i middle = _mm512_load_si512(index->planes[1] + slot),
                      high = _mm512_load_si512(index->planes[2] + slot);
#define COUNT(class)                                                                               \
    counts[class] = _mm512_shrdi_epi64(                                                            \
        counts[class],                                                                             \
        _mm512_popcnt_epi64(_mm512_ternarylogic_epi64(high, middle, low, 1 << (class))), 16)
        COUNT(0), COUNT(1), COUNT(2), COUNT(3), COUNT(4), COUNT(5), COUNT(6), COUNT(7);
#undef COUNT
    }
}

/* Each lane plus all the lanes below it. */
ALWAYS_INLINE __m512i running_sums(__m512i words) {
#pragma GCC unroll 5
    for (int step = 1; step < WORD_LANES; step *= 2)
        words = _mm512_add_epi16(
            words, _mm512_maskz_permutexvar_epi16(
                       UINT32_MAX << step,
                       _mm512_sub_epi16(counting_words(), _mm512_set1_epi16((short)step)), words));
    return words;
}

static void count_classes(size_t groups, tile_index *index) {
    /* count_row() leaves the four quarters of a row interleaved. */
    const __m512i in_order = _mm512_or_si512(_mm512_slli_epi16(counting_words(), 2),
                                             _mm512_srli_epi16(counting_words(), 3));
    lookahead ahead = index->ahead;
    __m512i sums[CLASS_LIMIT] = {0}, counts[CLASS_LIMIT];
    for (size_t row = 0; row < ROWS; row++) {
        lookahead_fetch(&ahead, 3, true);
        count_row(index, row, counts);
        const __mmask32 present = (__mmask32)lowest_bits((groups + ROWS - 1 - row) / ROWS);
#pragma GCC unroll 8
        for (size_t class = 0; class < CLASS_LIMIT; class++) {
            _mm512_store_si512(index->before[class] + row * WORD_LANES, sums[class]);
            sums[class] = _mm512_add_epi16(
                sums[class], _mm512_maskz_permutexvar_epi16(present, in_order, counts[class]));
        }
    }
    index->ahead.at = ahead.at;
#pragma GCC unroll 8
    for (size_t class = 0; class < CLASS_LIMIT; class++) {
        const __m512i through = running_sums(sums[class]);
        const __m512i earlier = _mm512_sub_epi16(through, sums[class]);
        for (__m512i *row = (__m512i *)index->before[class], *end = row + ROWS; row < end; row++)
            *row = _mm512_add_epi16(*row, earlier);
        index->totals[class] =
            (uint32_t)_mm_extract_epi16(_mm512_extracti32x4_epi32(through, 3), 7);
    }
}

/* Each caller fixes `comparing` and `indexing`, and gives only what those need. */
ALWAYS_INLINE size_t scan(const uint8_t *base, const uint8_t *next, size_t length, unsigned width,
                          bool comparing, const classifier *given, tile_index *index, bool indexing,
                          uint32_t first, uint32_t *positions) {
    vector_sorter sorter = {0};
    if (indexing)
        sorter = (vector_sorter){
            _mm512_set1_epi32(given->exponent_shift), _mm512_set1_epi8((char)given->exponent_mask),
            _mm512_set1_epi8((char)given->lowest),
            _mm512_slli_epi16(_mm512_broadcast_i32x4(_mm_loadu_epi8(given->class_of)),
                              8 - CLASS_PLANES)};
    _Alignas(64) uint64_t differences[TILE_GROUPS];
    scan_pace pace = indexing ? lookahead_pace(&index->ahead, base, length / GROUP_ELEMENTS, width)
                              : (scan_pace){base, next, FETCH_AHEAD_BYTES, LINE_BYTES * width};
    size_t group = 0, at = 0;
    for (; group < length / GROUP_ELEMENTS; group++, at += (size_t)GROUP_ELEMENTS * width) {
        pace_fetch(&pace, width, comparing);
        if (comparing)
            compare_group(base + at, next + at, width, ALL_OF_GROUP, differences + group);
        if (indexing)
            classify_group(base + at, &sorter, width, ALL_OF_GROUP, index, slot_of_group(group));
    }
    const uint64_t rest = lowest_bits(length % GROUP_ELEMENTS);
    if (rest && comparing)
        compare_group(base + at, next + at, width, rest, differences + group);
    if (rest && indexing)
        classify_group(base + at, &sorter, width, rest, index, slot_of_group(group));
    group += rest != 0;
    if (indexing)
        count_classes(group, index);
    return comparing ? list_tile(differences, group, first, positions) : 0;
}

static size_t find_in_tile(const uint8_t *base, const uint8_t *next, size_t length, unsigned width,
                           uint32_t first, uint32_t *positions) {
    WITH_CONSTANT_WIDTH(
        width, return scan(base, next, length, WIDTH, true, NULL, NULL, false, first, positions));
}

static size_t find_changes(const uint8_t *base, const uint8_t *next, size_t length, unsigned width,
                           uint32_t first, uint32_t *positions) {
    size_t count = 0;
    for (size_t at = 0; at < length; at += TILE_ELEMENTS)
        count +=
            find_in_tile(base + at * width, next + at * width, min_u64(TILE_ELEMENTS, length - at),
                         width, first + (uint32_t)at, positions + count);
    return count;
}

static void index_tile(const uint8_t *base, size_t length, const classifier *sorter,
                       tile_index *index) {
    WITH_FLOAT_WIDTH(sorter->width,
                     scan(base, NULL, length, WIDTH, false, sorter, index, true, 0, NULL));
}

static size_t scan_tile(const uint8_t *base, const uint8_t *next, size_t length,
                        const classifier *sorter, tile_index *index, uint32_t first,
                        uint32_t *positions) {
    WITH_FLOAT_WIDTH(sorter->width, return scan(base, next, length, WIDTH, true, sorter, index,
                                                true, first, positions));
}

/* ---- Many changes at once -------------------------------------------------------------------- */

static size_t pick_class(const ranked_changes *c, size_t count, unsigned class,
                         uint32_t *restrict gaps, uint32_t *restrict differences) {
    size_t picked = 0;
    for (size_t at = 0; at < count; at += GROUP_ELEMENTS) {
        const uint64_t members = _mm512_mask_cmpeq_epi8_mask(lowest_bits(count - at),
                                                             _mm512_loadu_si512(c->classes + at),
                                                             _mm512_set1_epi8((char)class));
#pragma GCC unroll 4
        for (size_t i = 0; i < GROUP_ELEMENTS; i += 16) {
            const __mmask16 some = (__mmask16)(members >> i);
            const __m512i ranks = _mm512_maskz_loadu_epi32(some, c->ranks + at + i),
                          moves = _mm512_maskz_loadu_epi32(some, c->differences + at + i);
            _mm512_storeu_si512(gaps + picked, _mm512_mask_compress_epi32(ranks, some, ranks));
            _mm512_storeu_si512(differences + picked,
                                _mm512_mask_compress_epi32(moves, some, moves));
            picked += (size_t)__builtin_popcount(some);
        }
    }
    __m512i earlier = _mm512_set1_epi32(-1);
    for (size_t at = 0; at < picked; at += 16) {
        const __m512i ranks = _mm512_loadu_si512(gaps + at);
        const __m512i steps = _mm512_sub_epi32(ranks, _mm512_alignr_epi32(ranks, earlier, 15));
        _mm512_storeu_si512(gaps + at, _mm512_sub_epi32(steps, _mm512_set1_epi32(1)));
        earlier = ranks;
    }
    return picked;
}

/* Finds the slots of 32 ranks at once: the column by halving, and then the row. Takes from each
 * rank the count before its group. */
ALWAYS_INLINE __m512i find_slots(const int16_t *before, __m512i *ranks) {
    const __m512i first_row = _mm512_load_si512(before);
    __m512i column = _mm512_setzero_si512();
#pragma GCC unroll 5
    for (short step = WORD_LANES / 2; step; step /= 2) {
        const __m512i trial = _mm512_or_si512(column, _mm512_set1_epi16(step));
        column = _mm512_mask_mov_epi16(
            column, _mm512_cmple_epu16_mask(_mm512_permutexvar_epi16(trial, first_row), *ranks),
            trial);
    }
    /* A later row's count is above the rank, so what is left of the rank wraps around. */
    __m512i rest = _mm512_sub_epi16(*ranks, _mm512_permutexvar_epi16(column, first_row));
    __m512i beyond = _mm512_setzero_si512();
#pragma GCC unroll 7
    for (size_t row = 1; row < ROWS; row++) {
        const __m512i left = _mm512_sub_epi16(
            *ranks, _mm512_permutexvar_epi16(column, _mm512_load_si512(before + row * WORD_LANES)));
        rest = _mm512_min_epu16(rest, left);
        beyond = _mm512_add_epi16(beyond, _mm512_srai_epi16(left, 15));
    }
    *ranks = rest;
    const __m512i row = _mm512_add_epi16(beyond, _mm512_set1_epi16(ROWS - 1));
    return _mm512_or_si512(column, _mm512_slli_epi16(row, 5));
}

/* All classes are searched before any result is used, so that the searches overlap. */
static size_t select_changes(tile_index *index, parsed_changes *c, uint32_t first,
                             uint32_t *restrict positions, uint32_t *restrict differences) {
    /* A change's slot, and above its rank within the group, its class. */
    uint16_t slots[TILE_ELEMENTS + WORD_LANES], rests[TILE_ELEMENTS + WORD_LANES];
    lookahead ahead = index->ahead;
    size_t count = 0;
    for (unsigned class = 0; class < c->classes; class++) {
        const __m512i earlier = _mm512_set1_epi32((int)c->earlier[class]),
                      total = _mm512_set1_epi32((int)index->totals[class]);
        for (size_t found = WORD_LANES; found == WORD_LANES; count += found) {
            const uint32_t *ranks = c->ranks + c->next[class];
            const __m512i low = _mm512_sub_epi32(_mm512_loadu_si512(ranks), earlier),
                          high = _mm512_sub_epi32(_mm512_loadu_si512(ranks + 16), earlier);
            found = _tzcnt_u32(_mm512_kunpackw(_mm512_cmpge_epu32_mask(high, total),
                                               _mm512_cmpge_epu32_mask(low, total)));
            lookahead_fetch(&ahead, 6, false);
            __m512i within =
                _mm512_permutex2var_epi16(low, _mm512_slli_epi16(counting_words(), 1), high);
            _mm512_storeu_si512(slots + count, find_slots(index->before[class], &within));
            _mm512_storeu_si512(rests + count,
                                _mm512_or_si512(within, _mm512_set1_epi16((short)(class << 8))));
            memcpy(differences + count, c->differences + c->next[class],
                   WORD_LANES * sizeof *differences);
            c->next[class] += found;
        }
        c->earlier[class] += index->totals[class];
    }
    for (size_t i = 0; i < count; i++) {
        if (i % 2)
            lookahead_fetch(&ahead, 1, false);
        const uint8_t slot = (uint8_t)slots[i], group = (uint8_t)(slot << 3 | slot >> 5);
        const uint64_t members = class_members(index, slot, class_flips[rests[i] >> 8]);
        positions[i] = first + group * (uint32_t)GROUP_ELEMENTS +
                       (uint32_t)_tzcnt_u64(_pdep_u64((uint64_t)1 << rests[i] % 64, members));
    }
    index->ahead.at = ahead.at;
    return count;
}

const kernel kernel_avx512 = {find_changes, list_set_bits,  index_tile,     scan_tile,
                              rank,         select_changes, pick_class,     put_class,
                              get_class,    split_words,    range_of_bytes, put_backwards};
