#include "codec/record.h"

#include "base/hash.h"
#include "base/text.h"

#include <inttypes.h>

static const char magic[8] = {'S', 'P', 'W', 'D', 'E', 'L', 'T', 'A'};

static uint64_t checksum(const uint8_t *data, size_t size) {
    return (uint64_t)hash_bytes(data, size, 0);
}

static size_t size_limit(record_kind kind) {
    return kind == RECORD_HEADER ? MAX_RECORD_BYTES : MAX_SEGMENT_BYTES;
}

void record_begin(buffer *out, record_kind kind) {
    buffer_clear(out);
    buffer_put_u8(out, (uint8_t)kind);
    buffer_put_u32(out, 0);
}

spw_status record_finish(buffer *out, spw_error *err) {
    TRY(buffer_status(out, err));
    size_t body = out->size - RECORD_HEAD_BYTES, limit = size_limit(out->data[0]);
    if (body + RECORD_FRAME_BYTES > limit)
        return FAIL(err, SPW_FORMAT, "a record would be above the limit of %zu bytes", limit);
    element_store(out->data + 1, 0, 4, body);
    buffer_put_u64(out, checksum(out->data, out->size));
    return buffer_status(out, err);
}

static spw_status read_head(const uint8_t *head, record_kind *kind, size_t *size, spw_error *err) {
    *kind = head[0];
    *size = element_load(head + 1, 0, 4) + RECORD_FRAME_BYTES;
    if (head[0] < RECORD_HEADER || head[0] > RECORD_TRAILER || *size > size_limit(*kind))
        return FAIL(err, SPW_FORMAT, "the delta is damaged: a record's kind or size is impossible");
    return SPW_OK;
}

spw_status record_open(slice record, record_kind *kind, slice *body, spw_error *err) {
    size_t size = RECORD_FRAME_BYTES;
    if (record.size >= size)
        TRY(read_head(record.data, kind, &size, err));
    if (record.size != size ||
        checksum(record.data, size - 8) != element_load(record.data + size - 8, 0, 8))
        return FAIL(err, SPW_FORMAT, "the delta is damaged: a record's checksum is wrong");
    *body = (slice){record.data + RECORD_HEAD_BYTES, size - RECORD_FRAME_BYTES};
    return SPW_OK;
}

spw_status delta_file_start(file *empty, spw_error *err) {
    uint8_t preamble[DELTA_PREAMBLE_BYTES];
    memcpy(preamble, magic, sizeof magic);
    element_store(preamble + sizeof magic, 0, 4, DELTA_FORMAT);
    return file_append(empty, preamble, sizeof preamble, err);
}

spw_status delta_file_create(file *f, const char *path, spw_error *err) {
    TRY(file_create(f, path, 0666, err));
    spw_status status = delta_file_start(f, err);
    if (status != SPW_OK)
        file_close(f);
    return status;
}

static spw_status append_record(void *f, slice record, spw_error *err) {
    return file_append(f, record.data, record.size, err);
}

record_sink delta_file_sink(file *f) {
    return (record_sink){append_record, f};
}

static spw_status check_preamble(const file *f, spw_error *err) {
    char start[32] = {0};
    size_t size = min_u64(f->size, sizeof start - 1);
    TRY(file_read(f, 0, start, size, err));
    if (text_starts_with(start, "version https://git-lfs"))
        return FAIL(err, SPW_FORMAT, "%s is a Git LFS pointer, not a delta: run `git lfs pull`",
                    f->path);
    if (memcmp(start, magic, min_u64(size, sizeof magic)) != 0)
        return FAIL(err, SPW_FORMAT, "%s is not a Sparrow delta, or its first bytes are damaged",
                    f->path);
    if (size < DELTA_PREAMBLE_BYTES)
        return FAIL(err, SPW_FORMAT, "%s: the delta is truncated", f->path);
    uint64_t format = element_load((const uint8_t *)start + sizeof magic, 0, 4);
    if (format != DELTA_FORMAT)
        return FAIL(err, SPW_FORMAT,
                    "%s has format version %" PRIu64 ", and Sparrow %s reads version %d: it needs "
                    "a newer Sparrow, or is damaged",
                    f->path, format, spw_release(), DELTA_FORMAT);
    return SPW_OK;
}

static spw_status await_bytes(delta_reader *in, uint64_t size, spw_error *err) {
    return in->await ? in->await(in->context, in->offset + size, err) : SPW_OK;
}

spw_status delta_reader_start(delta_reader *in, spw_error *err) {
    TRY(await_bytes(in, DELTA_PREAMBLE_BYTES, err));
    in->offset = DELTA_PREAMBLE_BYTES;
    return check_preamble(&in->file, err);
}

spw_status delta_reader_open(delta_reader *in, const char *path, spw_error *err) {
    *in = (delta_reader){0};
    if (path_is_folder(path))
        return FAIL(err, SPW_IO, "%s is a folder, where a delta is expected", path);
    TRY(file_open(&in->file, path, err));
    spw_status status = delta_reader_start(in, err);
    if (status != SPW_OK)
        file_close(&in->file);
    return status;
}

static uint64_t bytes_left(const delta_reader *in) {
    return in->file.size - in->offset;
}

/* A file too short for a record's head gives the size of the smallest record. */
static spw_status peek(const delta_reader *in, record_kind *kind, size_t *size, spw_error *err) {
    uint8_t head[RECORD_HEAD_BYTES];
    *kind = RECORD_SEGMENT;
    *size = RECORD_FRAME_BYTES;
    if (bytes_left(in) < *size)
        return SPW_OK;
    TRY(file_read(&in->file, in->offset, head, sizeof head, err));
    return read_head(head, kind, size, err);
}

bool delta_reader_is_ready(const delta_reader *in) {
    record_kind kind;
    size_t size;
    return !in->await || (peek(in, &kind, &size, NULL) == SPW_OK && size <= bytes_left(in));
}

spw_status delta_reader_next(delta_reader *in, buffer *out, record_kind *kind, spw_error *err) {
    size_t size;
    TRY(await_bytes(in, RECORD_FRAME_BYTES, err));
    TRY(peek(in, kind, &size, err));
    TRY(await_bytes(in, size + (*kind == RECORD_TRAILER), err));
    if (bytes_left(in) < size)
        return FAIL(err, SPW_FORMAT, "the delta is truncated, or a record's size is damaged");
    if (*kind == RECORD_TRAILER && bytes_left(in) > size)
        return FAIL(err, SPW_FORMAT, "the delta is damaged: bytes follow its end");
    void *room = buffer_extend(out, size);
    if (!room)
        return FAIL_MEMORY(err);
    TRY(file_read(&in->file, in->offset, room, size, err));
    in->offset += size;
    return SPW_OK;
}

void delta_reader_close(delta_reader *in) {
    file_close(&in->file);
}
