#include "net/strong_hash.h"

#include "net/tls.h"

#define SLICE_BLOCKS 256

typedef struct {
    const snapshot *weights;
    block blocks[SLICE_BLOCKS];
    sha256 hashes[SLICE_BLOCKS];
} hashed_slice;

spw_status strong_hasher_open(strong_hasher *h, replica *r, spw_error *err) {
    *h = (strong_hasher){0};
    return snapshot_open(&h->weights, r, err);
}

void strong_hasher_close(strong_hasher *h) {
    snapshot_close(&h->weights);
}

static spw_status hash_manifest(const manifest *m, sha256 *out, spw_error *err) {
    buffer text = {0};
    buffer_put_u8(&text, m->lone_file);
    buffer_put_varint(&text, m->shard_count);
    for (size_t i = 0; i < m->shard_count; i++) {
        buffer_put_text(&text, m->shards[i].name);
        buffer_put_text(&text, m->shards[i].metadata);
    }
    buffer_put_varint(&text, m->tensor_count);
    for (size_t i = 0; i < m->tensor_count; i++) {
        tensor_describe(&m->tensors[i], &text);
        buffer_put_varint(&text, m->tensors[i].shard);
    }
    buffer_put_varint(&text, m->file_count);
    for (size_t i = 0; i < m->file_count; i++) {
        const side_file *f = &m->files[i];
        const sha256 contents = sha256_of((slice){f->data, f->size});
        buffer_put_text(&text, f->name);
        buffer_put(&text, &contents, sizeof contents);
    }
    *out = sha256_of(buffer_slice(&text));
    const spw_status status = buffer_status(&text, err);
    buffer_free(&text);
    return status;
}

static spw_status hash_block(void *context, size_t index, unsigned worker, spw_error *err) {
    hashed_slice *s = context;
    const block *b = &s->blocks[index];
    const uint8_t *data;
    TRY(snapshot_view(s->weights, b, s->weights->replica->codec.coders[worker].next, &data, err));
    s->hashes[index] = sha256_of((slice){data, block_bytes(b)});
    return SPW_OK;
}

spw_status strong_hasher_continue(strong_hasher *h, bool *finished, spw_error *err) {
    if (!h->has_begun)
        TRY(hash_manifest(&h->weights.manifest, &h->hash, err));
    h->has_begun = true;
    hashed_slice s = {.weights = &h->weights};
    size_t count = 0;
    for (uint64_t bytes = 0; count < SLICE_BLOCKS && bytes < SNAPSHOT_SLICE_BYTES &&
                             next_block(&h->weights.manifest, &h->cursor, &s.blocks[count]);)
        bytes += block_bytes(&s.blocks[count++]);
    TRY(pool_run(h->weights.replica->codec.workers, count, hash_block, &s, err));
    for (size_t i = 0; i < count; i++) {
        const sha256 pair[] = {h->hash, s.hashes[i]};
        h->hash = sha256_of((slice){(const uint8_t *)pair, sizeof pair});
    }
    *finished = count == 0;
    return SPW_OK;
}

spw_status strong_hash_of(replica *r, sha256 *out, spw_error *err) {
    strong_hasher h;
    spw_status status = strong_hasher_open(&h, r, err);
    for (bool finished = false; status == SPW_OK && !finished;)
        status = strong_hasher_continue(&h, &finished, err);
    *out = h.hash;
    strong_hasher_close(&h);
    return status;
}
