#include "checkpoint/digest.h"

#include "base/text.h"

#include <stdlib.h>

#define PIECE_BYTES (8 * CHUNK_BYTES)
#define BATCH_PIECES 256

void hasher_advance(range_hasher *h, size_t size) {
    hasher_advance_and_fetch(h, size, NULL);
}

void hasher_advance_and_fetch(range_hasher *h, size_t size, lookahead *ahead) {
    while (h->done < h->end) {
        uint64_t chunk = h->done / CHUNK_BYTES;
        uint64_t chunk_end = min_u64((chunk + 1) * CHUNK_BYTES, h->tensor->bytes);
        uint64_t stop = min_u64(chunk_end, h->end);
        if (stop > h->start + size)
            return;
        hash128 hash = hash_bytes_and_fetch(h->data + (h->done - h->start), stop - h->done,
                                            h->tensor->first_chunk + chunk, ahead);
        bool whole = h->done % CHUNK_BYTES == 0 && stop == chunk_end;
        *(whole ? &h->whole : &h->partial) += hash;
        h->done = stop;
    }
}

spw_status digest_finish(const manifest *m, hash128 chunk_sum, spw_digest *out, spw_error *err) {
    buffer text = {0};
    for (size_t i = 0; i < m->tensor_count; i++)
        tensor_describe(&m->tensors[i], &text);
    buffer_put(&text, &chunk_sum, sizeof chunk_sum);
    spw_status status = buffer_status(&text, err);
    if (status == SPW_OK) {
        hash128 hash = hash_bytes(text.data, text.size, 0);
        memcpy(out->bytes, &hash, sizeof out->bytes);
    }
    buffer_free(&text);
    return status;
}

typedef struct {
    const tensor_info *tensor;
    uint64_t offset, size;
    hash128 sum;
} piece;

typedef struct {
    const model *weights;
    uint8_t *scratch;
    piece pieces[BATCH_PIECES];
    size_t count;
    hash128 sum;
} digest_batch;

static spw_status hash_piece(void *context, size_t index, unsigned worker, spw_error *err) {
    digest_batch *batch = context;
    piece *p = &batch->pieces[index];
    const uint8_t *data;
    TRY(model_view(batch->weights, p->tensor, p->offset, p->size,
                   batch->scratch + worker * PIECE_BYTES, &data, err));
    range_hasher hasher = hasher_start(p->tensor, p->offset, data, p->size);
    hasher_advance(&hasher, p->size);
    p->sum = hasher.whole;
    return SPW_OK;
}

static spw_status hash_batch(digest_batch *batch, pool *workers, progress *work, spw_error *err) {
    TRY(pool_run(workers, batch->count, hash_piece, batch, err));
    uint64_t bytes = 0;
    for (size_t i = 0; i < batch->count; i++) {
        batch->sum += batch->pieces[i].sum;
        bytes += batch->pieces[i].size;
    }
    batch->count = 0;
    return progress_add(work, bytes, err);
}

static spw_status hash_tensors(digest_batch *batch, pool *workers, progress *work, spw_error *err) {
    const manifest *m = &batch->weights->manifest;
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *tensor = &m->tensors[i];
        for (uint64_t at = 0; at < tensor->bytes; at += PIECE_BYTES) {
            batch->pieces[batch->count++] =
                (piece){tensor, at, min_u64(PIECE_BYTES, tensor->bytes - at), 0};
            if (batch->count == BATCH_PIECES)
                TRY(hash_batch(batch, workers, work, err));
        }
    }
    return hash_batch(batch, workers, work, err);
}

spw_status digest_model(const model *weights, pool *workers, progress *work, spw_digest *out,
                        spw_error *err) {
    digest_batch batch = {.weights = weights, .scratch = malloc(pool_size(workers) * PIECE_BYTES)};
    if (!batch.scratch)
        return FAIL_MEMORY(err);
    spw_status status = hash_tensors(&batch, workers, work, err);
    free(batch.scratch);
    return status == SPW_OK ? digest_finish(&weights->manifest, batch.sum, out, err) : status;
}

digest_text digest_hex(const spw_digest *digest) {
    digest_text hex;
    hex_encode(digest->bytes, sizeof digest->bytes, hex.text);
    return hex;
}
