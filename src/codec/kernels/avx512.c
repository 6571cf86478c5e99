/* The kernel for x86-64 with AVX-512. Its scans only store masks, which are then listed, counted
 * and searched many at a time. */
#include "codec/kernels/class_codes.h"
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
                                  uint64_t present, tile_index *index, size_t group) {
    const __m512i above =
        _mm512_subs_epu8(exponent_bytes(base, sorter, width, present), sorter->lowest);
    __m512i classes = _mm512_shuffle_epi8(
        sorter->class_of, _mm512_min_epu8(above, _mm512_set1_epi8(WINDOW_EXPONENTS - 1)));
    index->planes[2][group] = _mm512_movepi8_mask(classes);
    index->planes[1][group] = _mm512_test_epi8_mask(classes, _mm512_set1_epi8(0x40));
    index->planes[0][group] = _mm512_test_epi8_mask(classes, _mm512_set1_epi8(0x20));
}

/* The counts of eight groups' classes, as the eight bytes of each group's lane. */
ALWAYS_INLINE __m512i count_eight_groups(const tile_index *index, size_t group, __mmask8 present) {
    __m512i planes[CLASS_PLANES], counts = _mm512_setzero_si512();
    for (size_t plane = 0; plane < CLASS_PLANES; plane++)
        planes[plane] = _mm512_maskz_load_epi64(present, index->planes[plane] + group);
#define COUNT(class)                                                                               \
    counts = _mm512_shrdi_epi64(                                                                   \
        counts,                                                                                    \
        _mm512_maskz_popcnt_epi64(                                                                 \
            present, _mm512_ternarylogic_epi64(planes[2], planes[1], planes[0], 1 << (class))),    \
        8)
    COUNT(0), COUNT(1), COUNT(2), COUNT(3), COUNT(4), COUNT(5), COUNT(6), COUNT(7);
#undef COUNT
    return counts;
}

/* Row g of `before` has a lane for each class, so the running sums need no shuffles. */
static void count_classes(size_t groups, tile_index *index) {
    _Alignas(64) uint64_t counts[TILE_GROUPS];
    for (size_t group = 0; group < TILE_GROUPS; group += 8)
        _mm512_store_si512(
            counts + group,
            count_eight_groups(index, group,
                               (__mmask8)lowest_bits(groups - min_u64(group, groups))));
    /* Gives the eight groups of class 0, then those of class 1, and so on. */
    const __m512i by_class = _mm512_or_si512(
        _mm512_and_si512(_mm512_slli_epi16(counting_bytes(), 3), _mm512_set1_epi8(0x38)),
        _mm512_and_si512(_mm512_srli_epi16(counting_bytes(), 3), _mm512_set1_epi8(0x07)));
    __m512i carried[2] = {0};
    lookahead ahead = index->ahead;
    for (size_t group = 0; group < TILE_GROUPS; group += 8) {
        lookahead_fetch(&ahead, PC, true);
        const __m512i bytes = _mm512_permutexvar_epi8(by_class, _mm512_load_si512(counts + group));
        for (size_t half = 0; half < 2; half++) {
            const __m512i own = _mm512_cvtepu8_epi16(half ? _mm512_extracti64x4_epi64(bytes, 1)
                                                          : _mm512_castsi512_si256(bytes));
            __m512i sums = _mm512_add_epi16(own, _mm512_slli_epi64(own, 16));
            sums = _mm512_add_epi16(sums, _mm512_slli_epi64(sums, 32));
            sums = _mm512_mask_add_epi16(sums, 0xF0F0F0F0, sums,
                                         _mm512_shuffle_epi8(sums, _mm512_set1_epi16(0x0706)));
            const __m512i before = _mm512_add_epi16(carried[half], _mm512_sub_epi16(sums, own));
            carried[half] = _mm512_add_epi16(carried[half],
                                             _mm512_shuffle_epi8(sums, _mm512_set1_epi16(0x0F0E)));
            int16_t (*rows)[TILE_GROUPS] = index->before + 4 * half;
            _mm_store_si128((__m128i *)(rows[0] + group), _mm512_castsi512_si128(before));
            _mm_store_si128((__m128i *)(rows[1] + group), _mm512_extracti32x4_epi32(before, 1));
            _mm_store_si128((__m128i *)(rows[2] + group), _mm512_extracti32x4_epi32(before, 2));
            _mm_store_si128((__m128i *)(rows[3] + group), _mm512_extracti32x4_epi32(before, 3));
        }
    }
    index->ahead.at = ahead.at;
    uint16_t totals[CLASS_LIMIT][8];
    memcpy(totals, carried, sizeof totals);
    for (size_t class = 0; class < CLASS_LIMIT; class++)
        index->totals[class] = totals[class][0];
}

/* It compares if `next` is given, and indexes if `given` is. Both are known when it is compiled. */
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
            classify_group(base + at, &sorter, width, ALL_OF_GROUP, index, group);
    }
    const uint64_t rest = lowest_bits(length % GROUP_ELEMENTS);
    if (rest && comparing)
        compare_group(base + at, next + at, width, rest, differences + group);
    if (rest && indexing)
        classify_group(base + at, &sorter, width, rest, index, group);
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

/* Entry `at` of a table of 256 words, for each lane. */
ALWAYS_INLINE __m512i look_up(const __m512i table[8], __m512i at) {
    const __mmask32 odd = _mm512_test_epi16_mask(at, _mm512_set1_epi16(64)),
                    high = _mm512_test_epi16_mask(at, _mm512_set1_epi16(128));
    __m512i quarters[4];
    for (size_t i = 0; i < 4; i++)
        quarters[i] = _mm512_permutex2var_epi16(table[2 * i], at, table[2 * i + 1]);
    return _mm512_mask_blend_epi16(high, _mm512_mask_blend_epi16(odd, quarters[0], quarters[1]),
                                   _mm512_mask_blend_epi16(odd, quarters[2], quarters[3]));
}

/* Finds the groups of 32 ranks at once, by halving. Takes from each the count before its group. */
ALWAYS_INLINE __m512i find_groups(const int16_t *before, __m512i *ranks) {
    __m512i table[8], groups = _mm512_setzero_si512(), passed = groups;
    for (size_t i = 0; i < 8; i++)
        table[i] = _mm512_load_si512(before + WORD_LANES * i);
    const __m512i coarse = look_up(table, _mm512_slli_epi16(counting_words(), 3));
#pragma GCC unroll 8
    for (short step = TILE_GROUPS / 2; step; step /= 2) {
        const __m512i trial = _mm512_or_si512(groups, _mm512_set1_epi16(step));
        const __m512i count = step >= 8
                                  ? _mm512_permutexvar_epi16(_mm512_srli_epi16(trial, 3), coarse)
                                  : look_up(table, trial);
        const __mmask32 beyond = _mm512_cmple_epu16_mask(count, *ranks);
        groups = _mm512_mask_mov_epi16(groups, beyond, trial);
        passed = _mm512_mask_mov_epi16(passed, beyond, count);
    }
    *ranks = _mm512_sub_epi16(*ranks, passed);
    return groups;
}

static size_t select_ranks(tile_index *index, unsigned class, uint32_t earlier,
                           const uint32_t *ranks, uint32_t first, uint32_t *restrict positions) {
    const uint64_t flips[] = {class_flips[class][0], class_flips[class][1], class_flips[class][2]};
    const __m512i offset = _mm512_set1_epi32((int)earlier),
                  total = _mm512_set1_epi32((int)index->totals[class]);
    lookahead ahead = index->ahead;
    size_t count = 0;
    for (size_t found = WORD_LANES; found == WORD_LANES; count += found) {
        const __m512i low = _mm512_sub_epi32(_mm512_loadu_si512(ranks + count), offset),
                      high = _mm512_sub_epi32(_mm512_loadu_si512(ranks + count + 16), offset);
        found = _tzcnt_u32(_mm512_kunpackw(_mm512_cmpge_epu32_mask(high, total),
                                           _mm512_cmpge_epu32_mask(low, total)));
        if (!found)
            break;
        lookahead_fetch(&ahead, PS, false);
        __m512i within =
            _mm512_permutex2var_epi16(low, _mm512_slli_epi16(counting_words(), 1), high);
        _Alignas(64) uint16_t groups[WORD_LANES], rests[WORD_LANES];
        _mm512_store_si512(groups, find_groups(index->before[class], &within));
        _mm512_store_si512(rests, within);
        for (size_t i = 0; i < found; i++) {
            lookahead_fetch(&ahead, PT, false);
            const uint64_t members = class_members(index, groups[i], flips);
            positions[count + i] =
                first + groups[i] * (uint32_t)GROUP_ELEMENTS +
                (uint32_t)_tzcnt_u64(_pdep_u64((uint64_t)1 << rests[i], members));
        }
    }
    index->ahead.at = ahead.at;
    return count;
}

const kernel kernel_avx512 = {find_changes, list_set_bits, index_tile, scan_tile, rank,
                              select_ranks, pick_class,    put_class,  get_class};
