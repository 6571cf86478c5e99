/* The codec's inner loops. There is one implementation per instruction set, and all give the same
 * results. Inputs need not be aligned. */
#pragma once

#include "base/lookahead.h"
#include "codec/kernels/bits.h"

#define CLASS_LIMIT 8
#define CLASS_PLANES 3
#define WINDOW_EXPONENTS 16
#define GROUP_ELEMENTS 64
#define TILE_GROUPS 256
/* Small enough that a tile and its index stay in the L1 and L2 caches. */
#define TILE_ELEMENTS ((size_t)GROUP_ELEMENTS * TILE_GROUPS)
/* The calls that list positions may write this many entries past their result. */
#define POSITION_SLACK 16
#define CLASS_SLACK 32
/* Without it, a group's planes would compete for one place in the cache. */
#define PLANE_PADDING 8

/* Sorts floats into classes: class_of[clamp(exponent - lowest, 0, 15)]. */
typedef struct {
    uint8_t width, exponent_shift, exponent_mask;
    uint8_t lowest;
    uint8_t class_of[WINDOW_EXPONENTS];
} classifier;

/* Turns a position in a tile into its rank among the elements of its class, and back. */
typedef struct {
    /* Bit i of planes[p][g] is bit p of the class of element 64 g + i. A kernel may keep the groups
     * in an order of its own, here and in `before`. */
    _Alignas(64) uint64_t planes[CLASS_PLANES][TILE_GROUPS + PLANE_PADDING];
    /* How many elements of each class lie before each group, and before every 16th group. */
    _Alignas(64) int16_t before[CLASS_LIMIT][TILE_GROUPS];
    int16_t before_sixteenth[CLASS_LIMIT][TILE_GROUPS / 16];
    /* A short tile counts as if it were filled up with zeros to a whole group. */
    uint32_t totals[CLASS_LIMIT];
    lookahead ahead; /* of the block that the tile is in; its owner sets it */
} tile_index;

/* A block's changes in order of position, as the encoder works through its tiles. */
typedef struct {
    const uint8_t *base, *next;
    classifier sorter;
    uint8_t class_of_exponent[256];
    const uint32_t *positions;
    uint8_t *classes;
    uint32_t *ranks;
    uint32_t *differences;
    uint32_t earlier[CLASS_LIMIT]; /* elements of each class in the tiles already ranked */
} ranked_changes;

/* A block's changes in order of class, as the decoder works through its tiles. */
typedef struct {
    const uint32_t *ranks, *differences; /* each class's ranks end with one beyond the block */
    unsigned classes;
    size_t next[CLASS_LIMIT];      /* each class's first change that is still to be made */
    uint32_t earlier[CLASS_LIMIT]; /* elements of each class in the tiles already done */
} parsed_changes;

static inline void ranked_changes_sort_by(ranked_changes *c, classifier sorter) {
    c->sorter = sorter;
    memset(c->class_of_exponent, sorter.class_of[WINDOW_EXPONENTS - 1], 256);
    memset(c->class_of_exponent, sorter.class_of[0], sorter.lowest);
    memcpy(c->class_of_exponent + sorter.lowest, sorter.class_of,
           min_u64(WINDOW_EXPONENTS, 256U - sorter.lowest));
}

/* Of some bytes: the lowest that is not zero, and the highest. */
typedef struct {
    unsigned lowest, highest;
} byte_range;

/* An entry has a code in its top bits, and the code's length in its lowest byte. `pairs` has an
 * entry for each two symbols, read as a word. */
typedef struct {
    uint64_t singles[256];
    uint64_t *pairs;
} code_tables;

typedef struct {
    /* Lists `first` plus the index of each element that differs, and returns how many. */
    size_t (*find_changes)(const uint8_t *base, const uint8_t *next, size_t length, unsigned width,
                           uint32_t first, uint32_t *positions);

    /* Lists the set bits of a bitmap, and returns how many. */
    size_t (*list_set_bits)(const uint64_t *bitmap, size_t words, uint32_t *positions);

    /* `length` is at most TILE_ELEMENTS. */
    void (*index_tile)(const uint8_t *base, size_t length, const classifier *sorter,
                       tile_index *index);

    /* find_changes() and index_tile() in one loop, so that indexing overlaps memory latency. */
    size_t (*scan_tile)(const uint8_t *base, const uint8_t *next, size_t length,
                        const classifier *sorter, tile_index *index, uint32_t first,
                        uint32_t *positions);

    /* Ranks the changes from `from` up to `to`, which lie in the tile that was indexed, and adds
     * the tile to `earlier`. */
    void (*rank)(tile_index *index, ranked_changes *changes, size_t from, size_t to);

    /* The inverse of rank(): takes the changes that lie in the tile that was indexed, class by
     * class, and returns how many. Lists `first` plus each one's position, and its difference. It
     * may read and write CLASS_SLACK entries too many. */
    size_t (*select)(tile_index *index, parsed_changes *changes, uint32_t first,
                     uint32_t *positions, uint32_t *differences);

    /* Of the first `count` changes, copies out one class's, with gaps in place of ranks, and
     * returns how many. It may read `classes` up to a multiple of 64. */
    size_t (*pick_class)(const ranked_changes *changes, size_t count, unsigned class,
                         uint32_t *gaps, uint32_t *differences);

    /* Codes one class's changes. It overwrites all three arrays, and may read CLASS_SLACK
     * entries past `count`. */
    void (*put_class)(bit_writer *out, uint32_t *gaps, uint32_t *differences, size_t count,
                      uint32_t *spare);

    /* Decodes what put_class() wrote, and may write CLASS_SLACK entries past `count`. Returns the
     * last rank plus one, which the caller must check, as damaged input can give any number. */
    uint64_t (*get_class)(bit_reader *in, uint32_t *ranks, uint32_t *differences, size_t count,
                          lookahead *ahead);

    /* Rotates each 16-bit element left by one bit, and parts its two bytes. */
    void (*split_words)(const uint8_t *data, size_t length, uint8_t *low, uint8_t *high);
    byte_range (*range_of_bytes)(const uint8_t *bytes, size_t length);
    /* Writes the symbols' codes, from the last symbol to the first. `out` must have room. */
    void (*put_backwards)(bit_writer *out, const uint8_t *symbols, size_t count,
                          const code_tables *codes);
} kernel;

extern const kernel kernel_portable, kernel_avx2, kernel_avx2_no_pdep, kernel_avx512, kernel_neon;

const kernel *kernel_active(void);

/* New minus old bit pattern, as a signed number of the element's width. */
ALWAYS_INLINE int32_t pattern_difference(const uint8_t *base, const uint8_t *next, size_t index,
                                         unsigned width) {
    uint64_t difference = element_load(next, index, width) - element_load(base, index, width);
    return width == 1 ? (int8_t)difference : width == 2 ? (int16_t)difference : (int32_t)difference;
}

/* A difference's magnitude minus one. A changed element's difference is never zero. */
ALWAYS_INLINE uint32_t difference_size(int32_t difference) {
    return (difference < 0 ? -(uint32_t)difference : (uint32_t)difference) - 1;
}
