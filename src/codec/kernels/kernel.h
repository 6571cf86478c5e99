/* The codec's inner loops. There is one implementation an instruction set, and all give the same
 * results. Inputs need not be aligned. */
#pragma once

#include "base/bytes.h"

#define CLASS_LIMIT 8
#define CLASS_PLANES 3
#define WINDOW_EXPONENTS 16
#define GROUP_ELEMENTS 64
#define TILE_GROUPS 256
/* Small enough that a tile and its index stay in the first two caches. */
#define TILE_ELEMENTS ((size_t)GROUP_ELEMENTS * TILE_GROUPS)
/* The calls that list positions may write this many entries past their result. */
#define POSITION_SLACK 8

/* Sorts floats into classes: class_of[clamp(exponent - lowest, 0, 15)]. */
typedef struct {
    uint8_t width, exponent_shift, exponent_mask;
    uint8_t lowest;
    uint8_t class_of[WINDOW_EXPONENTS];
} classifier;

/* Turns a position in a tile into its rank among the elements of its class, and back. */
typedef struct {
    /* Bit i of planes[g][p] is bit p of the class of element 64 g + i. */
    _Alignas(64) uint64_t planes[TILE_GROUPS][CLASS_PLANES];
    /* How many of each class lie before each group, and before every 16th. */
    int16_t before[CLASS_LIMIT][TILE_GROUPS];
    int16_t before_sixteenth[CLASS_LIMIT][TILE_GROUPS / 16];
    /* A short tile counts as if it were filled up with zeros to a whole group. */
    uint32_t totals[CLASS_LIMIT];
} tile_index;

/* Memory that the next tile will need. Loops that only compute ask for it as they go. */
typedef struct {
    const uint8_t *at, *end;
} read_ahead;

typedef struct {
    /* Lists `first` plus the index of each element that differs, and returns how many. */
    size_t (*find_changes)(const uint8_t *base, const uint8_t *next, size_t length, unsigned width,
                           uint32_t first, uint32_t *positions);

    /* Lists the set bits of a bitmap, and returns how many. */
    size_t (*list_set_bits)(const uint64_t *bitmap, size_t words, uint32_t *positions);

    /* `length` is at most TILE_ELEMENTS. */
    void (*index_tile)(const uint8_t *base, size_t length, const classifier *sorter,
                       tile_index *index, read_ahead ahead);

    /* For each position, taken modulo TILE_ELEMENTS: its class, and that class's `earlier` plus
     * its rank in the tile. */
    void (*rank)(const tile_index *index, const uint32_t earlier[CLASS_LIMIT],
                 const uint32_t *positions, size_t count, uint8_t *classes, uint32_t *ranks,
                 read_ahead ahead);

    /* The reverse, for one class: turns ranks into `first` plus a position. It stops at the first
     * rank beyond this tile, which must exist, and returns how many came before it. */
    size_t (*select)(const tile_index *index, unsigned class, uint32_t earlier,
                     const uint32_t *ranks, uint32_t first, uint32_t *positions, read_ahead *ahead);
} kernel;

extern const kernel kernel_portable, kernel_avx2, kernel_avx2_no_pdep, kernel_neon;

const kernel *kernel_active(void);

/* The bytes of the tile after the one that starts at element `first`. */
static inline read_ahead tile_after(const uint8_t *data, size_t first, size_t length,
                                    unsigned width) {
    return (read_ahead){data + min_u64(first + TILE_ELEMENTS, length) * width,
                        data + min_u64(first + 2 * TILE_ELEMENTS, length) * width};
}
