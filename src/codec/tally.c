#include "codec/tally.h"

#include <stdlib.h>

struct split_chunk {
    size_t tensor;
    uint64_t offset;
};

spw_status tally_open(tally *t, const manifest *m, spw_error *err) {
    *t = (tally){0};
    return coverage_open(&t->covered, m, err);
}

void tally_close(tally *t) {
    coverage_close(&t->covered);
    free(t->split);
    *t = (tally){0};
}

spw_status tally_claim(tally *t, const block *b, spw_error *err) {
    TRY(coverage_add(&t->covered, b, err));
    /* A split chunk is noted by the one block that holds its first byte. */
    uint64_t end = block_offset(b) + block_bytes(b), last_chunk = end - end % CHUNK_BYTES;
    if (end == last_chunk || end == b->tensor->bytes || last_chunk < block_offset(b))
        return SPW_OK;
    if (!ARRAY_RESERVE(t->split, t->split_capacity, t->split_count))
        return FAIL_MEMORY(err);
    t->split[t->split_count++] =
        (struct split_chunk){(size_t)(b->tensor - t->covered.manifest->tensors), last_chunk};
    return SPW_OK;
}

spw_status tally_finish(const tally *t, const model *weights, spw_digest *digest, spw_error *err) {
    TRY(coverage_check_complete(&t->covered, err));
    if (t->split_count && !weights)
        return FAIL(err, SPW_INVALID, "ranges that split a chunk need a copy of the weights");
    hash128 sum = t->sum;
    for (size_t i = 0; i < t->split_count; i++) {
        const tensor_info *tensor = &weights->manifest.tensors[t->split[i].tensor];
        uint64_t offset = t->split[i].offset, size = min_u64(CHUNK_BYTES, tensor->bytes - offset);
        uint8_t scratch[CHUNK_BYTES];
        const uint8_t *data;
        TRY(model_view(weights, tensor, offset, size, scratch, &data, err));
        range_hasher hasher = hasher_start(tensor, offset, data, size);
        hasher_advance(&hasher, size);
        sum += hasher.whole;
    }
    return digest_finish(t->covered.manifest, sum, digest, err);
}
