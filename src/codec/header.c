#include "codec/header.h"

#include "base/text.h"

#include <stdlib.h>
#include <zstd.h>

enum {
    HAS_BASE = 1,
    LONE_FILE = 2
};

/* Higher levels gain little on names, and the header holds up the first segment. */
#define ZSTD_LEVEL 6
#define MAX_TABLE_BYTES (128 * MIB)

static spw_status damaged(spw_error *err) {
    return FAIL(err, SPW_FORMAT, "the delta's header is damaged");
}

static void put_compressed(buffer *out, slice raw) {
    size_t capacity = ZSTD_compressBound(raw.size), start = out->size;
    uint8_t *room = buffer_extend(out, 4 + capacity);
    if (!room)
        return;
    size_t size = ZSTD_compress(room + 4, capacity, raw.data, raw.size, ZSTD_LEVEL);
    out->failed = ZSTD_isError(size);
    element_store(room, 0, 4, size);
    out->size = out->failed ? start : start + 4 + size;
}

/* The caller frees `*raw`, also after a failure. */
static spw_status read_compressed(reader *in, size_t size, uint8_t **raw, spw_error *err) {
    slice frame = read_slice(in, read_u32(in));
    if (in->failed)
        return damaged(err);
    *raw = malloc(size + 1);
    if (!*raw)
        return FAIL_MEMORY(err);
    return ZSTD_decompress(*raw, size, frame.data, frame.size) == size ? SPW_OK : damaged(err);
}

static void put_table(buffer *out, const manifest *next, const manifest *base) {
    buffer_put_varint(out, next->shard_count);
    for (size_t i = 0; i < next->shard_count; i++) {
        buffer_put_text(out, next->shards[i].name);
        buffer_put_text(out, next->shards[i].metadata);
    }
    buffer_put_varint(out, next->tensor_count);
    for (size_t i = 0; i < next->tensor_count; i++) {
        tensor_describe(&next->tensors[i], out);
        buffer_put_varint(out, next->tensors[i].shard);
    }
    buffer_put_varint(out, next->file_count);
    for (size_t i = 0; i < next->file_count; i++) {
        const side_file *f = &next->files[i];
        buffer_put_text(out, f->name);
        buffer_put_varint(out, f->size);
        buffer_put(out, &f->hash, sizeof f->hash);
        buffer_put_u8(out, !manifest_file_like(base, f));
    }
}

spw_status header_write(buffer *record, const manifest *next, const manifest *base,
                        const spw_digest *base_digest, spw_error *err) {
    buffer table = {0};
    put_table(&table, next, base);
    record_begin(record, RECORD_HEADER);
    record->failed |= table.failed;
    buffer_put_u8(record, (base_digest ? HAS_BASE : 0) | (next->lone_file ? LONE_FILE : 0));
    if (base_digest)
        buffer_put(record, base_digest, sizeof *base_digest);
    buffer_put_varint(record, table.size);
    put_compressed(record, buffer_slice(&table));
    buffer_free(&table);
    for (size_t i = 0; i < next->file_count; i++)
        if (!manifest_file_like(base, &next->files[i]))
            put_compressed(record, (slice){next->files[i].data, next->files[i].size});
    return record_finish(record, err);
}

static spw_status read_shard(reader *table, manifest *m, spw_error *err) {
    char name[MAX_FILE_NAME + 1];
    read_text(table, name, sizeof name);
    slice text = read_blob(table);
    if (table->failed || !text_is_utf8((const char *)text.data, text.size))
        return damaged(err);
    char *metadata = strndup((const char *)text.data, text.size);
    spw_status status = metadata ? manifest_add_shard(m, name, metadata, err) : FAIL_MEMORY(err);
    free(metadata);
    return status;
}

static spw_status read_tensor(reader *table, manifest *m, spw_error *err) {
    char name[MAX_TENSOR_NAME + 1], type_name[32];
    uint64_t shape[MAX_RANK];
    read_text(table, name, sizeof name);
    read_text(table, type_name, sizeof type_name);
    size_t rank = read_bounded(table, MAX_RANK);
    for (size_t i = 0; i < rank; i++)
        shape[i] = read_varint(table);
    size_t shard = read_varint(table);
    /* Blocks refer to tensors by number, so sealing must not reorder them. */
    if (table->failed ||
        (m->tensor_count && strcmp(m->tensors[m->tensor_count - 1].name, name) >= 0))
        return damaged(err);
    const dtype *type = dtype_named(type_name);
    if (!type)
        return FAIL(err, SPW_FORMAT, "the dtype %s needs a newer Sparrow", type_name);
    return manifest_add_tensor(m, name, type, shape, rank, shard, err);
}

static spw_status read_side_file(reader *table, reader *contents, manifest *m, spw_error *err) {
    char name[sizeof TEMPLATE_FOLDER + MAX_FILE_NAME + 1];
    hash128 hash;
    read_text(table, name, sizeof name);
    uint64_t size = read_varint(table);
    read_into(table, &hash, sizeof hash);
    bool included = read_bounded(table, 1);
    if (table->failed)
        return damaged(err);
    TRY(manifest_list_file(m, name, size, hash, err));
    if (!included)
        return SPW_OK;
    side_file *f = &m->files[m->file_count - 1];
    TRY(read_compressed(contents, size, &f->data, err));
    return hash_bytes(f->data, size, 0) == hash ? SPW_OK : damaged(err);
}

static spw_status read_table(reader *table, reader *contents, manifest *m, spw_error *err) {
    for (uint64_t left = read_varint(table); left; left--)
        TRY(read_shard(table, m, err));
    for (uint64_t left = read_varint(table); left; left--)
        TRY(read_tensor(table, m, err));
    for (uint64_t left = read_varint(table); left; left--)
        TRY(read_side_file(table, contents, m, err));
    if (!reader_finished(table) || !reader_finished(contents) || (m->lone_file && m->file_count))
        return damaged(err);
    return manifest_seal(m, err);
}

static spw_status open_as(slice record, record_kind wanted, reader *in, spw_error *err) {
    record_kind kind;
    slice body;
    TRY(record_open(record, &kind, &body, err));
    *in = reader_of(body);
    if (kind != wanted)
        return FAIL(err, SPW_FORMAT, "the delta is damaged: its records are out of order");
    return SPW_OK;
}

spw_status header_read(slice record, delta_header *out, spw_error *err) {
    *out = (delta_header){0};
    reader in;
    TRY(open_as(record, RECORD_HEADER, &in, err));
    uint64_t flags = read_bounded(&in, HAS_BASE | LONE_FILE);
    out->has_base = flags & HAS_BASE;
    out->manifest.lone_file = flags & LONE_FILE;
    if (out->has_base)
        read_into(&in, &out->base, sizeof out->base);
    size_t size = read_bounded(&in, MAX_TABLE_BYTES);
    uint8_t *raw = NULL;
    spw_status status = read_compressed(&in, size, &raw, err);
    reader table = reader_of((slice){raw, size});
    if (status == SPW_OK)
        status = read_table(&table, &in, &out->manifest, err);
    free(raw);
    if (status != SPW_OK)
        manifest_free(&out->manifest);
    return status;
}

spw_status trailer_write(buffer *record, const spw_digest *digest, spw_error *err) {
    record_begin(record, RECORD_TRAILER);
    buffer_put(record, digest, sizeof *digest);
    return record_finish(record, err);
}

spw_status trailer_read(slice record, spw_digest *digest, spw_error *err) {
    reader in;
    TRY(open_as(record, RECORD_TRAILER, &in, err));
    read_into(&in, digest, sizeof *digest);
    return reader_finished(&in) ? SPW_OK : FAIL(err, SPW_FORMAT, "the delta's trailer is damaged");
}
