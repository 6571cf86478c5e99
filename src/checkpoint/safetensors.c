#include "checkpoint/safetensors.h"

#include "base/text.h"
#include "checkpoint/json.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    uint64_t begin, end;
    const char *name;
} extent;

/* Recognises files that are often mistaken for safetensors, and returns a message or NULL. */
static const char *describe_wrong_format(const char *start) {
    if (text_starts_with(start, "version https://git-lfs"))
        return "this is a Git LFS pointer, not the weights: run `git lfs pull`";
    /* A header size of 640 also begins 80 02, like a pickle, but its third byte is zero. */
    bool bare_pickle = start[0] == '\x80' && start[1] >= 2 && start[1] <= 5 && start[2];
    if (bare_pickle || text_starts_with(start, "PK\3\4"))
        return "this is a PyTorch pickle, which Sparrow never loads: save it as safetensors";
    if (text_starts_with(start, "SPWDELTA"))
        return "this is a Sparrow delta, where a checkpoint is expected";
    if (text_starts_with(start, "GGUF"))
        return "this is a GGUF file, not safetensors";
    return NULL;
}

static spw_status read_header_size(const file *f, uint64_t *size, spw_error *err) {
    char start[32] = {0};
    TRY(file_read(f, 0, start, min_u64(f->size, sizeof start - 1), err));
    memcpy(size, start, sizeof *size);
    if (f->size >= 8 && *size <= MAX_SAFETENSORS_HEADER && *size <= f->size - 8)
        return SPW_OK;
    const char *wrong_format = describe_wrong_format(start);
    if (wrong_format)
        return FAIL(err, SPW_FORMAT, "%s", wrong_format);
    if (f->size < 8)
        return FAIL(err, SPW_FORMAT, "%" PRIu64 " bytes are too few for a safetensors file",
                    f->size);
    if (*size > MAX_SAFETENSORS_HEADER)
        return FAIL(err, SPW_FORMAT,
                    "not a safetensors file, or a damaged one: its header would have %" PRIu64
                    " bytes, above the limit of %d",
                    *size, MAX_SAFETENSORS_HEADER);
    return FAIL(err, SPW_FORMAT, "the file is truncated inside its header");
}

static spw_status load_header(const file *f, uint64_t size, json_t **header, spw_error *err) {
    uint8_t *text = malloc(size + 1);
    if (!text)
        return FAIL_MEMORY(err);
    spw_status status = file_read(f, 8, text, size, err);
    if (status == SPW_OK && (status = json_parse_object((slice){text, size}, header, err)))
        error_prefix(err, "damaged safetensors header");
    free(text);
    return status;
}

static bool read_naturals(const json_t *array, uint64_t *out, size_t capacity) {
    for (size_t i = 0; i < json_array_size(array) && i < capacity; i++) {
        const json_t *item = json_array_get(array, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0)
            return false;
        out[i] = (uint64_t)json_integer_value(item);
    }
    return json_is_array(array);
}

static spw_status add_tensor(manifest *m, const char *name, const json_t *entry, extent *where,
                             spw_error *err) {
    const char *type_name = json_plain_string(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    uint64_t dimensions[MAX_RANK], ends[2] = {0};
    if (!type_name || !read_naturals(shape, dimensions, MAX_RANK) ||
        json_array_size(offsets) != 2 || !read_naturals(offsets, ends, 2))
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" lacks a valid dtype, shape or data_offsets",
                    name);
    const dtype *type = dtype_named(type_name);
    if (!type)
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" has the unknown dtype %s", name, type_name);
    TRY(manifest_add_tensor(m, name, type, dimensions, json_array_size(shape), m->shard_count - 1,
                            err));
    if (ends[1] < ends[0] || ends[1] - ends[0] != m->tensors[m->tensor_count - 1].bytes)
        return FAIL(err, SPW_FORMAT, "the data_offsets of tensor \"%s\" do not fit its shape",
                    name);
    *where = (extent){ends[0], ends[1], name};
    return SPW_OK;
}

static int by_position(const void *left, const void *right) {
    const extent *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static spw_status check_tiling(extent *extents, size_t count, uint64_t data_size, spw_error *err) {
    qsort(extents, count, sizeof *extents, by_position);
    uint64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        if (extents[i].begin != end)
            return FAIL(err, SPW_FORMAT, "tensor \"%s\" %s the data before it", extents[i].name,
                        extents[i].begin < end ? "overlaps" : "leaves a gap after");
        end = extents[i].end;
    }
    if (end > data_size)
        return FAIL(err, SPW_FORMAT, "the file is truncated: %" PRIu64 " bytes are missing",
                    end - data_size);
    if (end < data_size)
        return FAIL(err, SPW_FORMAT, "%" PRIu64 " bytes at the end belong to no tensor",
                    data_size - end);
    return SPW_OK;
}

static spw_status add_shard(manifest *m, const char *name, const json_t *metadata, spw_error *err) {
    if (!metadata || json_is_null(metadata))
        return manifest_add_shard(m, name, "", err);
    if (!json_is_object(metadata))
        return FAIL(err, SPW_FORMAT, "__metadata__ is not an object");
    /* Keys are sorted because writers order them at random, and deltas must be reproducible. */
    buffer text = {0};
    json_append(&text, metadata, JSON_COMPACT | JSON_SORT_KEYS);
    buffer_put_u8(&text, '\0');
    spw_status status = buffer_status(&text, err);
    if (status == SPW_OK)
        status = manifest_add_shard(m, name, (const char *)text.data, err);
    buffer_free(&text);
    return status;
}

static spw_status add_tensors(manifest *m, json_t *header, uint64_t data_start, uint64_t data_size,
                              buffer *offsets, spw_error *err) {
    extent *extents = calloc(json_object_size(header) + 1, sizeof *extents);
    if (!extents)
        return FAIL_MEMORY(err);
    spw_status status = SPW_OK;
    size_t count = 0;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (status != SPW_OK || strcmp(name, "__metadata__") == 0)
            continue;
        status = add_tensor(m, name, entry, &extents[count], err);
        buffer_put_u64(offsets, data_start + extents[count++].begin);
    }
    if (status == SPW_OK)
        status = check_tiling(extents, count, data_size, err);
    free(extents);
    return status == SPW_OK ? buffer_status(offsets, err) : status;
}

spw_status safetensors_read(const file *f, const char *name, manifest *m, buffer *offsets,
                            spw_error *err) {
    uint64_t size = 0;
    json_t *header = NULL;
    spw_status status = read_header_size(f, &size, err);
    if (status == SPW_OK)
        status = load_header(f, size, &header, err);
    if (status == SPW_OK)
        status = add_shard(m, name, json_object_get(header, "__metadata__"), err);
    if (status == SPW_OK)
        status = add_tensors(m, header, 8 + size, f->size - 8 - size, offsets, err);
    json_decref(header);
    if (status == SPW_FORMAT)
        error_prefix(err, "%s", f->path);
    return status;
}

static void append_entry(buffer *header, const tensor_info *tensor, uint64_t begin) {
    json_t *shape = json_array();
    for (size_t i = 0; i < tensor->rank; i++)
        header->failed |= json_array_append_new(shape, json_integer((json_int_t)tensor->shape[i]));
    json_t *name = json_string(tensor->name);
    json_t *entry =
        json_pack("{s:s,s:o,s:[I,I]}", "dtype", tensor->type->name, "shape", shape, "data_offsets",
                  (json_int_t)begin, (json_int_t)begin + (json_int_t)tensor->bytes);
    json_append(header, name, JSON_COMPACT);
    buffer_put_u8(header, ':');
    json_append(header, entry, JSON_COMPACT);
    json_decref(name);
    json_decref(entry);
}

/* Entries are written one at a time, since a tree of all of them could outgrow the heap. */
static void build_header(model *weights, size_t shard, buffer *header) {
    const manifest *m = &weights->manifest;
    const char *metadata = m->shards[shard].metadata;
    buffer_put_u64(header, 0);
    buffer_put_u8(header, '{');
    const size_t empty_size = header->size;
    if (*metadata) {
        static const char key[] = "\"__metadata__\":";
        buffer_put(header, key, sizeof key - 1);
        buffer_put(header, metadata, strlen(metadata));
    }
    /* Wider types go first, which keeps every tensor aligned. */
    uint64_t offset = 0;
    for (unsigned width = 8; width; width /= 2) {
        for (size_t i = 0; i < m->tensor_count; i++) {
            const tensor_info *tensor = &m->tensors[i];
            if (tensor->shard != shard || tensor->type->width != width)
                continue;
            if (header->size > empty_size)
                buffer_put_u8(header, ',');
            append_entry(header, tensor, offset);
            weights->places[i].offset = offset;
            offset += tensor->bytes;
        }
    }
    buffer_put_u8(header, '}');
    buffer_put(header, "       ", -header->size % 8);
}

spw_status safetensors_lay_out(model *weights, size_t shard, spw_error *err) {
    buffer header = {0};
    build_header(weights, shard, &header);
    spw_status status = buffer_status(&header, err);
    if (status == SPW_OK && header.size - 8 > MAX_SAFETENSORS_HEADER)
        status = FAIL(err, SPW_FORMAT, "a safetensors header would be above the limit of %d bytes",
                      MAX_SAFETENSORS_HEADER);
    if (status == SPW_OK &&
        (status = json_check_limits((slice){header.data + 8, header.size - 8}, err)))
        error_prefix(err, "a safetensors header could not be read back");
    if (status == SPW_OK) {
        element_store(header.data, 0, 8, header.size - 8);
        status = file_append(&weights->files[shard], header.data, header.size, err);
    }
    for (size_t i = 0; i < weights->manifest.tensor_count; i++)
        if (weights->manifest.tensors[i].shard == shard)
            weights->places[i].offset += header.size;
    buffer_free(&header);
    return status;
}
