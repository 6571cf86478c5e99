/* The loops of the kernels that lack AVX-512. Such a file includes this, defines the four
 * primitives declared in it, and so gets the loops compiled for its instruction set. */
#pragma once

#include "codec/kernels/class_codes.h"
#include "codec/kernels/planes.h"
#include "codec/kernels/ranks.h"

/* The address that a position is stored at depends on the changes before it. Where speculative
 * store bypass is disabled, every later load waits for that address. So positions are listed this
 * many groups behind the comparison, by when the address is known. */
#define LISTING_LAG 8

/* Bit i says whether element i of 64 differs. */
ALWAYS_INLINE uint64_t group_differences(const uint8_t *base, const uint8_t *next, unsigned width);

/* The class planes of 64 elements. */
ALWAYS_INLINE void group_planes(const uint8_t *base, const classifier *sorter, unsigned width,
                                uint64_t planes[CLASS_PLANES]);

/* How many of 16 ascending counts are at most `rank`. */
ALWAYS_INLINE unsigned count_at_most(const int16_t *counts, uint32_t rank);

/* Writes the running sum before each of the counts, and returns their total. */
ALWAYS_INLINE uint32_t running_sums(const uint8_t counts[TILE_GROUPS], int16_t before[TILE_GROUPS]);

ALWAYS_INLINE size_t slot_of_group(size_t group) {
    return group;
}

/* Lists the set bits. Most groups have under four changes, so four entries are always written: a
 * branch for each bit would be mispredicted half the time. */
ALWAYS_INLINE uint32_t *list_bits(uint64_t bits, uint32_t first, uint32_t *out) {
    uint32_t *end = out + __builtin_popcountll(bits);
    do {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            *out++ = first + trailing_zeros(bits);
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

/* overlaps[s][g] counts the elements of group g whose class has every bit of s set. Seven such
 * counts are cheaper than eight per-class ones, which count_classes() derives with vector code. */
typedef uint8_t overlap_counts[CLASS_LIMIT][TILE_GROUPS];
typedef uint8_t byte_vector __attribute__((vector_size(16)));

ALWAYS_INLINE void index_group(const uint8_t *base, const classifier *sorter, unsigned width,
                               size_t group, tile_index *restrict index, overlap_counts overlaps) {
    uint64_t p[CLASS_PLANES];
    group_planes(base, sorter, width, p);
    const uint64_t sets[CLASS_LIMIT] = {0,    p[0],        p[1],        p[0] & p[1],
                                        p[2], p[0] & p[2], p[1] & p[2], p[0] & p[1] & p[2]};
#pragma GCC unroll 3
    for (int plane = 0; plane < CLASS_PLANES; plane++)
        index->planes[plane][group] = p[plane];
#pragma GCC unroll 7
    for (int set = 1; set < CLASS_LIMIT; set++)
        overlaps[set][group] = (uint8_t)__builtin_popcountll(sets[set]);
}

ALWAYS_INLINE void count_classes(overlap_counts overlaps, size_t groups, tile_index *index) {
    memset(overlaps[0], GROUP_ELEMENTS, groups);
    for (int set = 0; groups < TILE_GROUPS && set < CLASS_LIMIT; set++)
        memset(overlaps[set] + groups, 0, TILE_GROUPS - groups);
    /* Inclusion and exclusion, one plane at a time. */
    for (size_t at = 0; at < TILE_GROUPS; at += sizeof(byte_vector)) {
        byte_vector counts[CLASS_LIMIT];
#pragma GCC unroll 8
        for (int set = 0; set < CLASS_LIMIT; set++)
            memcpy(&counts[set], overlaps[set] + at, sizeof *counts);
#pragma GCC unroll 3
        for (int plane = 0; plane < CLASS_PLANES; plane++)
#pragma GCC unroll 8
            for (int set = 0; set < CLASS_LIMIT; set++)
                if (!(set >> plane & 1))
                    counts[set] -= counts[set | 1 << plane];
#pragma GCC unroll 8
        for (int set = 0; set < CLASS_LIMIT; set++)
            memcpy(overlaps[set] + at, &counts[set], sizeof *counts);
    }
    for (int class = 0; class < CLASS_LIMIT; class ++) {
        index->totals[class] = running_sums(overlaps[class], index->before[class]);
        for (size_t i = 0; i < TILE_GROUPS / 16; i++)
            index->before_sixteenth[class][i] = index->before[class][16 * i];
    }
}

/* Without `comparing`, it only indexes. */
ALWAYS_INLINE size_t scan_tile_of(const uint8_t *base, const uint8_t *next, size_t length,
                                  const classifier *shared, unsigned width, bool comparing,
                                  tile_index *index, uint32_t first, uint32_t *positions) {
    const classifier sorter = *shared; /* a copy, which the stores below cannot alias */
    _Alignas(64) overlap_counts overlaps;
    uint32_t *out = positions;
    uint64_t differences[TILE_GROUPS];
    scan_pace pace = lookahead_pace(&index->ahead, base, length / GROUP_ELEMENTS, width);
    size_t group = 0, at = 0;
    for (; group < length / GROUP_ELEMENTS; group++, at += GROUP_ELEMENTS) {
        pace_fetch(&pace, width, comparing);
        if (comparing) {
            differences[group] = group_differences(base + at * width, next + at * width, width);
            if (group >= LISTING_LAG)
                out = list_bits(differences[group - LISTING_LAG],
                                first + (uint32_t)at - LISTING_LAG * GROUP_ELEMENTS, out);
        }
        index_group(base + at * width, &sorter, width, group, index, overlaps);
    }
    for (size_t late = group - min_u64(group, LISTING_LAG); comparing && late < group; late++)
        out = list_bits(differences[late], first + (uint32_t)late * GROUP_ELEMENTS, out);
    if (at < length) {
        uint8_t padded[GROUP_ELEMENTS * sizeof(uint64_t)] = {0};
        memcpy(padded, base + at * width, (length - at) * width);
        index_group(padded, &sorter, width, group++, index, overlaps);
        if (comparing)
            out += find_changes(base + at * width, next + at * width, length - at, width,
                                first + (uint32_t)at, out);
    }
    count_classes(overlaps, group, index);
    return comparing ? (size_t)(out - positions) : 0;
}

static void index_tile(const uint8_t *base, size_t length, const classifier *sorter,
                       tile_index *index) {
    WITH_FLOAT_WIDTH(sorter->width,
                     scan_tile_of(base, NULL, length, sorter, WIDTH, false, index, 0, NULL));
}

static size_t scan_tile(const uint8_t *base, const uint8_t *next, size_t length,
                        const classifier *sorter, tile_index *index, uint32_t first,
                        uint32_t *positions) {
    WITH_FLOAT_WIDTH(sorter->width, return scan_tile_of(base, next, length, sorter, WIDTH, true,
                                                        index, first, positions));
}

static size_t pick_class(const ranked_changes *c, size_t count, unsigned class,
                         uint32_t *restrict gaps, uint32_t *restrict differences) {
    uint8_t wanted[GROUP_ELEMENTS];
    memset(wanted, (int)class, sizeof wanted);
    size_t picked = 0;
    uint32_t after = 0;
    for (size_t at = 0; at < count; at += GROUP_ELEMENTS) {
        uint64_t members = ~group_differences(c->classes + at, wanted, 1);
        if (count - at < GROUP_ELEMENTS)
            members &= ((uint64_t)1 << (count - at)) - 1;
        for (; members; members &= members - 1) {
            size_t i = at + (size_t)__builtin_ctzll(members);
            gaps[picked] = c->ranks[i] - after;
            differences[picked++] = c->differences[i];
            after = c->ranks[i] + 1;
        }
    }
    return picked;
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

ALWAYS_INLINE size_t select_with(unsigned (*nth_bit)(uint64_t, unsigned), tile_index *index,
                                 parsed_changes *c, uint32_t first, uint32_t *restrict positions,
                                 uint32_t *restrict differences) {
    lookahead ahead = index->ahead;
    size_t count = 0;
    for (unsigned class = 0; class < c->classes; class ++) {
        const uint64_t flips[] = {class_flips[class][0], class_flips[class][1],
                                  class_flips[class][2]};
        const int16_t *before = index->before[class];
        const uint32_t *ranks = c->ranks + c->next[class];
        const uint32_t total = index->totals[class], earlier = c->earlier[class];
        size_t found = 0;
        for (uint32_t rank; (rank = ranks[found] - earlier) < total; found++) {
            lookahead_fetch(&ahead, 1, false);
            size_t group = (size_t)16 * (count_at_most(index->before_sixteenth[class], rank) - 1);
            group += count_at_most(before + group, rank) - 1;
            positions[count + found] =
                first + (uint32_t)group * GROUP_ELEMENTS +
                nth_bit(class_members(index, group, flips), rank - (uint32_t)before[group]);
        }
        for (size_t i = 0; i < found; i += CLASS_SLACK)
            memcpy(differences + count + i, c->differences + c->next[class] + i,
                   CLASS_SLACK * sizeof *differences);
        c->next[class] += found;
        c->earlier[class] += total;
        count += found;
    }
    index->ahead.at = ahead.at;
    return count;
}

static size_t select_plainly(tile_index *index, parsed_changes *changes, uint32_t first,
                             uint32_t *positions, uint32_t *differences) {
    return select_with(nth_bit_plainly, index, changes, first, positions, differences);
}

#define KERNEL_WITH(select)                                                                        \
    {find_changes, list_set_bits, index_tile, scan_tile,   rank,           select,                 \
     pick_class,   put_class,     get_class,  split_words, range_of_bytes, put_backwards}
