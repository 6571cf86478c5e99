/* The loops that every kernel shares. A kernel's file includes this, defines the four primitives
 * declared in it, and so gets the loops compiled for its instruction set. */
#pragma once

#include "codec/kernels/kernel.h"

/* Bit i says whether element i of 64 differs. */
ALWAYS_INLINE uint64_t group_differences(const uint8_t *base, const uint8_t *next, unsigned width);

/* The class planes of 64 elements. */
ALWAYS_INLINE void group_planes(const uint8_t *base, const classifier *sorter, unsigned width,
                                uint64_t planes[CLASS_PLANES]);

/* How many of 16 ascending counts are at most `rank`. */
ALWAYS_INLINE unsigned count_at_most(const int16_t *counts, uint32_t rank);

/* Writes the running sum before each of the counts, and returns their total. */
ALWAYS_INLINE uint32_t running_sums(const uint8_t counts[TILE_GROUPS], int16_t before[TILE_GROUPS]);

ALWAYS_INLINE void read_line_ahead(read_ahead *ahead) {
    if (ahead->at < ahead->end) {
        __builtin_prefetch(ahead->at, 0, 2);
        ahead->at += min_u64(64, (uint64_t)(ahead->end - ahead->at));
    }
}

/* Most groups hold under four changes, so that many are written blindly: a branch for each would
 * be mispredicted half the time. */
ALWAYS_INLINE uint32_t *list_bits(uint64_t bits, uint32_t first, uint32_t *out) {
    uint32_t *end = out + __builtin_popcountll(bits);
    do {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            *out++ = first + (bits ? (uint32_t)__builtin_ctzll(bits) : 64);
            bits &= bits - 1;
        }
    } while (__builtin_expect(bits != 0, 0));
    return end;
}

ALWAYS_INLINE size_t find_changes_of(const uint8_t *base, const uint8_t *next, size_t length,
                                     unsigned width, uint32_t first, uint32_t *positions) {
    uint32_t *out = positions;
    size_t at = 0;
    for (; at + GROUP_ELEMENTS <= length; at += GROUP_ELEMENTS)
        out = list_bits(group_differences(base + at * width, next + at * width, width),
                        first + (uint32_t)at, out);
    for (; at < length; at++)
        if (element_load(base, at, width) != element_load(next, at, width))
            *out++ = first + (uint32_t)at;
    return (size_t)(out - positions);
}

static size_t find_changes(const uint8_t *base, const uint8_t *next, size_t length, unsigned width,
                           uint32_t first, uint32_t *positions) {
    WITH_CONSTANT_WIDTH(width, return find_changes_of(base, next, length, WIDTH, first, positions));
}

static size_t list_set_bits(const uint64_t *bitmap, size_t words, uint32_t *positions) {
    uint32_t *out = positions;
    for (size_t word = 0; word < words; word++)
        out = list_bits(bitmap[word], (uint32_t)word * 64, out);
    return (size_t)(out - positions);
}

/* overlaps[s][g] counts the elements of group g whose class has every bit of s. Seven such counts
 * are cheaper than eight classes', and the rest is arithmetic that compilers vectorise. */
typedef uint8_t overlap_counts[CLASS_LIMIT][TILE_GROUPS];

ALWAYS_INLINE void index_group(const uint8_t *base, const classifier *sorter, unsigned width,
                               size_t group, tile_index *restrict index, overlap_counts overlaps) {
    uint64_t p[CLASS_PLANES];
    group_planes(base, sorter, width, p);
    const uint64_t sets[CLASS_LIMIT] = {0,    p[0],        p[1],        p[0] & p[1],
                                        p[2], p[0] & p[2], p[1] & p[2], p[0] & p[1] & p[2]};
#pragma GCC unroll 3
    for (int plane = 0; plane < CLASS_PLANES; plane++)
        index->planes[group][plane] = p[plane];
#pragma GCC unroll 7
    for (int set = 1; set < CLASS_LIMIT; set++)
        overlaps[set][group] = (uint8_t)__builtin_popcountll(sets[set]);
}

ALWAYS_INLINE void count_classes(overlap_counts overlaps, size_t groups, tile_index *index) {
    memset(overlaps[0], GROUP_ELEMENTS, groups);
    for (int set = 0; groups < TILE_GROUPS && set < CLASS_LIMIT; set++)
        memset(overlaps[set] + groups, 0, TILE_GROUPS - groups);
    /* Inclusion and exclusion, one plane at a time. */
    for (size_t group = 0; group < TILE_GROUPS; group++)
#pragma GCC unroll 3
        for (int bit = 1; bit < CLASS_LIMIT; bit *= 2)
#pragma GCC unroll 8
            for (int set = 0; set < CLASS_LIMIT; set++)
                if (!(set & bit))
                    overlaps[set][group] -= overlaps[set | bit][group];
    for (int class = 0; class < CLASS_LIMIT; class ++) {
        index->totals[class] = running_sums(overlaps[class], index->before[class]);
        for (size_t i = 0; i < TILE_GROUPS / 16; i++)
            index->before_sixteenth[class][i] = index->before[class][16 * i];
    }
}

ALWAYS_INLINE void index_tile_of(const uint8_t *base, size_t length, const classifier *shared,
                                 unsigned width, tile_index *index, read_ahead ahead) {
    const classifier sorter = *shared; /* a copy, which the stores below cannot alias */
    _Alignas(64) overlap_counts overlaps;
    const size_t group_bytes = (size_t)GROUP_ELEMENTS * width;
    const size_t groups_ahead = (size_t)(ahead.end - ahead.at) / group_bytes;
    size_t group = 0;
    for (; group < length / GROUP_ELEMENTS; group++) {
        if (group < groups_ahead)
            for (size_t line = 0; line < width; line++)
                __builtin_prefetch(ahead.at + group * group_bytes + line * 64, 0, 2);
        index_group(base + group * group_bytes, &sorter, width, group, index, overlaps);
    }
    if (length % GROUP_ELEMENTS) {
        uint8_t padded[GROUP_ELEMENTS * sizeof(uint64_t)] = {0};
        memcpy(padded, base + group * group_bytes, length % GROUP_ELEMENTS * width);
        index_group(padded, &sorter, width, group++, index, overlaps);
    }
    count_classes(overlaps, group, index);
}

static void index_tile(const uint8_t *base, size_t length, const classifier *sorter,
                       tile_index *index, read_ahead ahead) {
    if (sorter->width == 2)
        index_tile_of(base, length, sorter, 2, index, ahead);
    else if (sorter->width == 1)
        index_tile_of(base, length, sorter, 1, index, ahead);
    else
        index_tile_of(base, length, sorter, 4, index, ahead);
}

/* All ones if the bit is clear. */
ALWAYS_INLINE uint64_t unless_bit(uint64_t bits, unsigned bit) {
    return (bits >> bit & 1) - 1;
}

static void rank(const tile_index *index, const uint32_t earlier[CLASS_LIMIT],
                 const uint32_t *positions, size_t count, uint8_t *restrict classes,
                 uint32_t *restrict ranks, read_ahead ahead) {
    for (size_t i = 0; i < count; i++) {
        read_line_ahead(&ahead);
        size_t group = positions[i] / GROUP_ELEMENTS % TILE_GROUPS;
        /* With the element at the top, only it and those before it remain. */
        unsigned shift = ~positions[i] % GROUP_ELEMENTS;
        uint64_t unlike = 0;
        unsigned class = 0;
#pragma GCC unroll 3
        for (int plane = CLASS_PLANES - 1; plane >= 0; plane--) {
            uint64_t bits = index->planes[group][plane] << shift;
            uint64_t own = -(bits >> 63);
            unlike |= bits ^ own;
            class = 2 * class - (unsigned)own;
        }
        uint32_t like_before = 63 - shift - (uint32_t)__builtin_popcountll(unlike >> shift);
        classes[i] = (uint8_t)class;
        ranks[i] = earlier[class] + (uint32_t)index->before[class][group] + like_before;
    }
}

/* The position of the set bit that has `rank` others below it, by halving. */
ALWAYS_INLINE unsigned nth_bit_plainly(uint64_t bits, unsigned rank) {
    unsigned position = 0;
#pragma GCC unroll 6
    for (unsigned half = 32; half; half /= 2) {
        unsigned below = (unsigned)__builtin_popcountll(bits >> position << (64 - half));
        unsigned beyond = -(unsigned)(rank >= below);
        rank -= below & beyond;
        position += half & beyond;
    }
    return position;
}

ALWAYS_INLINE size_t select_with(unsigned (*nth_bit)(uint64_t, unsigned), const tile_index *index,
                                 unsigned class, uint32_t earlier, const uint32_t *ranks,
                                 uint32_t first, uint32_t *restrict positions, read_ahead *shared) {
    const uint64_t flip0 = unless_bit(class, 0), flip1 = unless_bit(class, 1),
                   flip2 = unless_bit(class, 2);
    const int16_t *before = index->before[class];
    const uint32_t total = index->totals[class];
    read_ahead ahead = *shared;
    size_t count = 0;
    for (uint32_t rank; (rank = ranks[count] - earlier) < total; count++) {
        read_line_ahead(&ahead);
        size_t group = (size_t)16 * (count_at_most(index->before_sixteenth[class], rank) - 1);
        group += count_at_most(before + group, rank) - 1;
        const uint64_t *planes = index->planes[group];
        uint64_t members = (planes[0] ^ flip0) & (planes[1] ^ flip1) & (planes[2] ^ flip2);
        positions[count] = first + (uint32_t)group * GROUP_ELEMENTS +
                           nth_bit(members, rank - (uint32_t)before[group]);
    }
    *shared = ahead;
    return count;
}

static size_t select_plainly(const tile_index *index, unsigned class, uint32_t earlier,
                             const uint32_t *ranks, uint32_t first, uint32_t *positions,
                             read_ahead *ahead) {
    return select_with(nth_bit_plainly, index, class, earlier, ranks, first, positions, ahead);
}
