/* A block is a run of one tensor's elements that is coded on its own. */
#pragma once

#include "checkpoint/digest.h"
#include "codec/exponents.h"
#include "codec/kernels/kernel.h"

#include <zstd.h>

#define BLOCK_MAX_LENGTH ((size_t)1 << 19)
#define BLOCK_MAX_BYTES MIB

/* These numbers are in the format. */
typedef enum {
    BLOCK_SAME = 0,
    BLOCK_CONDITIONED = 1,
    BLOCK_VARINT = 2,
    BLOCK_DENSE = 3,
    BLOCK_INTEGER = 4,
    BLOCK_ENCODINGS
} block_encoding;

typedef struct {
    const tensor_info *tensor;
    uint64_t first; /* in units of the dtype's width, as are the next two */
    size_t length, changed;
    block_encoding encoding;
    slice payload;
    bool may_be_integer; /* for the encoder; the first release cannot read that encoding */
} block;

static inline size_t block_max_length(const dtype *type) {
    return min_u64(BLOCK_MAX_LENGTH, BLOCK_MAX_BYTES / type->width);
}

static inline uint64_t block_offset(const block *b) {
    return b->first * b->tensor->type->width;
}

static inline size_t block_bytes(const block *b) {
    return b->length * b->tensor->type->width;
}

/* No payload is larger, in any encoding. */
static inline size_t block_payload_limit(const block *b) {
    return block_bytes(b) + b->length + 256;
}

static inline bool block_encoding_suits(block_encoding encoding, const dtype *type) {
    return encoding == BLOCK_CONDITIONED ? type->exponent_bits != 0
                                         : encoding != BLOCK_INTEGER || dtype_is_code(type);
}

const char *block_encoding_name(block_encoding encoding);

/* One thread's working memory: 20 MiB, of which sparse blocks touch little. */
typedef struct {
    tile_index index;
    const kernel *kernel;
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;

    /* The last block's changes: where they are, and what was there before, in the dtype's width. */
    size_t changed;
    uint32_t positions[BLOCK_MAX_LENGTH + POSITION_SLACK];
    uint8_t old_values[BLOCK_MAX_BYTES];

    /* Changes in order of class; each class has a spare entry for an end mark. */
    uint32_t class_ranks[BLOCK_MAX_LENGTH + CLASS_LIMIT + CLASS_SLACK];
    uint32_t class_differences[BLOCK_MAX_LENGTH + CLASS_LIMIT + CLASS_SLACK];
    /* Changes in order of position. */
    uint32_t ranks[BLOCK_MAX_LENGTH];
    uint32_t differences[BLOCK_MAX_LENGTH];
    uint8_t classes[BLOCK_MAX_LENGTH];
    uint32_t spare[BLOCK_MAX_LENGTH];

    uint8_t planes[BLOCK_MAX_BYTES];
    uint64_t pairs[PAIR_TABLE_ENTRIES];
    uint8_t payload[BLOCK_MAX_BYTES + BLOCK_MAX_LENGTH + 512];
    /* Scratch space into which the caller reads blocks of weights that are in files. */
    uint8_t base[BLOCK_MAX_BYTES], next[BLOCK_MAX_BYTES];
} block_coder;

/* Worker threads, each with its own coder. One thread at a time may use a codec. */
typedef struct {
    pool *workers;
    block_coder *coders;
} codec;

spw_status codec_open(codec *c, unsigned threads, spw_error *err);
void codec_close(codec *c);

/* Codes `next` against `base`, which may be NULL, into `out`, of block_payload_limit() bytes. Fills
 * in the rest of `b`, runs `hasher` over `next`, and leaves changed positions in `coder`. */
spw_status block_encode(block_coder *coder, block *b, spw_encoding wanted, const uint8_t *base,
                        const uint8_t *next, range_hasher *hasher, uint8_t *out, spw_error *err);

/* Turns `data` from the base's contents into the block's, and runs `hasher` over it. With
 * `undoable`, the changes are left in `coder`, even after a failure. Without it, a dense block
 * does not read `data`. */
spw_status block_decode(block_coder *coder, const block *b, uint8_t *data, bool undoable,
                        range_hasher *hasher, spw_error *err);

/* Writes `next` to `data` at the coder's positions, and keeps the old values. */
void block_overwrite(block_coder *coder, uint8_t *data, const uint8_t *next, unsigned width);
