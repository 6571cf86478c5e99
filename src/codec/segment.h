/* A segment holds blocks, from any ranges of any tensors, and a check of their new contents. */
#pragma once

#include "codec/block.h"
#include "codec/record.h"

/* A block's default position, straight after the previous block. */
typedef struct {
    size_t tensor;
    uint64_t first;
} segment_cursor;

/* Start from a zeroed struct with `manifest` set. */
typedef struct {
    const manifest *manifest;
    buffer record;
    segment_cursor cursor;
    uint64_t weight_bytes; /* in the blocks so far; zero between segments */
    uint64_t check;
} segment_writer;

/* Bytes of weights per segment. They code to 35 KB at 1% changed, and to 6 MB in an anchor. */
#define SEGMENT_WEIGHT_BYTES (8 * MIB)

static inline bool segment_is_full(const segment_writer *out) {
    return max_u64(out->weight_bytes, out->record.size) >= SEGMENT_WEIGHT_BYTES;
}

/* What a block adds to its segment's check. */
static inline uint64_t segment_check_of(const range_hasher *hasher) {
    return (uint64_t)(hasher->whole + hasher->partial);
}

void segment_add(segment_writer *out, const block *b, uint64_t check);
/* Hands the segment, if it has any block, to the sink. */
spw_status segment_flush(segment_writer *out, const record_sink *sink, spw_error *err);

typedef struct {
    const manifest *manifest;
    reader in;
    segment_cursor cursor;
    uint64_t check;
} segment_reader;

spw_status segment_open(segment_reader *segment, const manifest *m, slice record, spw_error *err);

static inline bool segment_has_more(const segment_reader *segment) {
    return segment->in.left > 0;
}

/* The block lies inside its tensor and within the limits; its payload points into the record. */
spw_status segment_next(segment_reader *segment, block *b, spw_error *err);
