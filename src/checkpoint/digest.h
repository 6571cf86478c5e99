/* The digest of a set of weights.
 *
 * Each chunk is hashed with its number, and the hashes are added up. A sum has no order, so any
 * thread or rank can hash any part, in the pass that reads it anyway. */
#pragma once

#include "base/log.h"
#include "base/pool.h"
#include "checkpoint/model.h"

/* Hashes a range of one tensor as a scan moves through it. */
typedef struct {
    const tensor_info *tensor;
    const uint8_t *data;
    uint64_t start, done, end; /* byte offsets in the tensor */
    hash128 whole;             /* the sum for the chunks that lie wholly in the range */
    hash128 partial;           /* the sum for the pieces of chunks at its ends */
} range_hasher;

static inline range_hasher hasher_start(const tensor_info *tensor, uint64_t offset,
                                        const uint8_t *data, size_t size) {
    return (range_hasher){tensor, data, offset, offset, offset + size, 0, 0};
}

/* Hashes as far as it can, given that the first `size` bytes of the range are now final. */
void hasher_advance(range_hasher *hasher, size_t size);
/* The same, for a scan that has more to read. */
void hasher_advance_and_fetch(range_hasher *hasher, size_t size, lookahead *ahead);

spw_status digest_finish(const manifest *m, hash128 chunk_sum, spw_digest *out, spw_error *err);

spw_status digest_model(const model *weights, pool *workers, progress *work, spw_digest *out,
                        spw_error *err);

static inline bool digest_equal(const spw_digest *a, const spw_digest *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* Returned by value, so that `digest_hex(&d).text` can be an argument. */
typedef struct {
    char text[2 * sizeof(spw_digest) + 1];
} digest_text;

digest_text digest_hex(const spw_digest *digest);
