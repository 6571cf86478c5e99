/* The block encodings, as block.c uses them. docs/internals/format.md specifies their bytes.
 *
 * The sparse encoders take the changes' positions from the coder. The sparse decoders work in
 * place, record each change in the coder, and return false for a damaged payload. */
#pragma once

#include "codec/block.h"
#include "codec/classes.h"

/* Finds a block's changes, a tile at a time, and ranks them while the tile is in cache. */
typedef struct {
    const block *block;
    class_edges classes; /* empty until enough changes have been seen to choose them */
    ranked_changes changes;
} conditioned_scanner;

void conditioned_start(conditioned_scanner *s, block_coder *coder, const block *b,
                       const uint8_t *base, const uint8_t *next);
void conditioned_scan(conditioned_scanner *s, block_coder *coder, size_t at, size_t length);
/* Returns the payload's size, or SIZE_MAX if it would be larger than the block. */
size_t conditioned_encode(const conditioned_scanner *s, block_coder *coder, uint8_t *out);
bool conditioned_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher);

/* Returns the payload's size, or SIZE_MAX if it would be larger than the block. */
size_t integer_encode(block_coder *coder, const block *b, const uint8_t *base, const uint8_t *next,
                      uint8_t *out);
bool integer_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher);

size_t varint_encode(const block_coder *coder, const block *b, const uint8_t *next, uint8_t *out);
/* It may run `hasher` over some of `next`. */
spw_status dense_encode(block_coder *coder, const block *b, const uint8_t *next,
                        range_hasher *hasher, uint8_t *out, size_t *size, spw_error *err);

bool varint_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher);
spw_status dense_decode(block_coder *coder, const block *b, uint8_t *data, spw_error *err);

/* Reads a copy of the payload, which has room behind it for loads to overhang. */
bit_reader block_bits(block_coder *coder, const block *b);

/* Makes the block's changes, whose ascending positions are in the coder, and hashes behind them.
 * Each adds its difference or, if those are NULL, writes its value. */
void block_write_in_order(block_coder *coder, const block *b, uint8_t *data,
                          const uint32_t *differences, const uint8_t *values, range_hasher *hasher);
