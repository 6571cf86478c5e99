/* Adds up blocks into the digest of the weights that they cover. */
#pragma once

#include "codec/coverage.h"

typedef struct {
    coverage covered;
    hash128 sum;
    /* Chunks that lie across blocks, which can be hashed only once all have come. */
    struct split_chunk *split;
    size_t split_count, split_capacity;
} tally;

spw_status tally_open(tally *t, const manifest *m, spw_error *err);
void tally_close(tally *t);

/* Call before a block is worked on: it refuses one that overlaps another. */
spw_status tally_claim(tally *t, const block *b, spw_error *err);

/* `weights` holds the result. It may be NULL if no chunk was split. */
spw_status tally_finish(const tally *t, const model *weights, spw_digest *digest, spw_error *err);
