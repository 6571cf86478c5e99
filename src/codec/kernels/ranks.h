/* Ranks a tile's changes within their classes. Every kernel's file includes this. */
#pragma once

#include "codec/kernels/kernel.h"

/* Where the index has a group. The kernel's file defines it. */
ALWAYS_INLINE size_t slot_of_group(size_t group);

/* As WITH_CONSTANT_WIDTH, for the widths that are coded by their exponent. */
#define WITH_FLOAT_WIDTH(width, statement)                                                         \
    do {                                                                                           \
        if ((width) != 1 && (width) != 2 && (width) != 4)                                          \
            __builtin_unreachable();                                                               \
        WITH_CONSTANT_WIDTH(width, statement);                                                     \
    } while (0)

/* XORed into a group's planes, these leave ones where an element is of the class. */
#define FLIPS(class) {((class) & 1) - 1ULL, ((class) >> 1 & 1) - 1ULL, ((class) >> 2) - 1ULL}
static const uint64_t class_flips[CLASS_LIMIT][4] = {FLIPS(0), FLIPS(1), FLIPS(2), FLIPS(3),
                                                     FLIPS(4), FLIPS(5), FLIPS(6), FLIPS(7)};

ALWAYS_INLINE uint64_t class_members(const tile_index *index, size_t group, const uint64_t *flips) {
    return (index->planes[0][group] ^ flips[0]) & (index->planes[1][group] ^ flips[1]) &
           (index->planes[2][group] ^ flips[2]);
}

ALWAYS_INLINE void describe_changes(const ranked_changes *c, size_t from, size_t to,
                                    unsigned width) {
    const uint8_t *base = c->base, *next = c->next;
    const uint32_t *positions = c->positions;
    uint32_t *restrict differences = c->differences;
    uint8_t *restrict classes = c->classes;
    const unsigned shift = c->sorter.exponent_shift, mask = c->sorter.exponent_mask;
    for (size_t i = from; i < to; i++) {
        size_t at = positions[i];
        uint8_t class = c->class_of_exponent[element_load(base, at, width) >> shift & mask];
        differences[i] = (uint32_t)pattern_difference(base, next, at, width);
        classes[i] = class;
    }
}

ALWAYS_INLINE void rank_each(const tile_index *index, const ranked_changes *c, size_t from,
                             size_t to, const lookahead *ahead) {
    const uint32_t *positions = c->positions;
    const uint8_t *classes = c->classes;
    uint32_t *restrict ranks = c->ranks;
    for (size_t i = from; i < to; i++) {
        if (ahead) {
            fetch_lines(ahead->base, ahead->at + (i - from) * LINE_BYTES, 1);
            fetch_lines(ahead->next, ahead->at + (i - from) * LINE_BYTES, 1);
        }
        size_t at = positions[i], group = slot_of_group(at / GROUP_ELEMENTS % TILE_GROUPS),
               class = classes[i];
        uint64_t before = class_members(index, group, class_flips[class])
                          << 1 << (~at % GROUP_ELEMENTS);
        ranks[i] = c->earlier[class] + (uint32_t)index->before[class][group] +
                   (uint32_t)__builtin_popcountll(before);
    }
}

/* Two short loops overlap their loads better than one long one. */
static void rank(tile_index *index, ranked_changes *c, size_t from, size_t to) {
    WITH_FLOAT_WIDTH(c->sorter.width, describe_changes(c, from, to, WIDTH));
    const lookahead ahead = index->ahead;
    /* With more, the scan would have too little left to fetch during its own work. */
    const size_t most = ahead.at < ahead.end ? TILE_GROUPS * c->sorter.width / 3 : 0;
    const size_t fetched = min_u64(to - from, most);
    rank_each(index, c, from, from + fetched, &ahead);
    rank_each(index, c, from + fetched, to, NULL);
    index->ahead.at += fetched * LINE_BYTES;
    for (unsigned class = 0; class < CLASS_LIMIT; class ++)
        c->earlier[class] += index->totals[class];
}
