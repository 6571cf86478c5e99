/* The block encodings, as block.c uses them. docs/format.md specifies their bytes.
 *
 * The sparse encoders take the changes' positions from the coder. The sparse decoders work in
 * place, record each change in the coder, and return false for a damaged payload. */
#pragma once

#include "codec/block.h"
#include "codec/classes.h"

/* Ranks a block's changes while the scan that finds them is under way. */
typedef struct {
    const block *block;
    const uint8_t *base, *next;
    class_edges classes; /* none until enough changes have been seen */
    classifier sorter;
    size_t indexed, ranked;
    uint32_t earlier[CLASS_LIMIT];
} conditioned_ranker;

/* Says that the changes among the first `scanned` elements are known. */
void conditioned_rank(conditioned_ranker *ranker, block_coder *coder, size_t scanned);
/* Returns the payload's size, or SIZE_MAX if it would be larger than the block. */
size_t conditioned_encode(const conditioned_ranker *ranker, block_coder *coder, uint8_t *out);
bool conditioned_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher);

/* These two write to the coder's `payload`. */
size_t varint_encode(block_coder *coder, const block *b, const uint8_t *next);
spw_status dense_encode(block_coder *coder, const block *b, const uint8_t *next, size_t *size,
                        spw_error *err);

bool varint_decode(block_coder *coder, const block *b, uint8_t *data);
spw_status dense_decode(block_coder *coder, const block *b, uint8_t *data, spw_error *err);
