#include "checkpoint/manifest.h"

#include "base/text.h"
#include "checkpoint/json.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Tensors, shards and files all begin with their name, so one comparison serves them all. */
static int by_name(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void *copy_of(const void *data, size_t size) {
    void *copy = malloc(size ? size : 1);
    if (copy && size)
        memcpy(copy, data, size);
    return copy;
}

static spw_status count_description(manifest *m, uint64_t bytes, spw_error *err) {
    m->description_bytes += bytes;
    if (m->description_bytes > MAX_DESCRIPTION_BYTES)
        return FAIL(err, SPW_FORMAT, "names, shapes and metadata are above the limit of %d MiB",
                    (int)(MAX_DESCRIPTION_BYTES / MIB));
    return SPW_OK;
}

/* A plain name cannot escape from the folder that it is joined to. */
static bool is_plain_name(const char *name) {
    size_t length = strlen(name);
    return length && length <= MAX_FILE_NAME && name[0] != '.' && !strchr(name, '/') &&
           text_is_utf8(name, length);
}

bool is_weights_file_name(const char *name) {
    static const char *const endings[] = {
        ".safetensors", ".index.json", ".bin",  ".pt",      ".pth",    ".ckpt",
        ".pkl",         ".h5",         ".ot",   ".msgpack", ".onnx",   ".onnx_data",
        ".gguf",        ".tflite",     ".nemo", ".mlmodel", ".distcp", ".delta"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with(name, endings[i]))
            return true;
    return false;
}

static spw_status check_metadata(const char *metadata, spw_error *err) {
    if (!*metadata)
        return SPW_OK;
    json_t *object;
    TRY(json_parse_object((slice){(const uint8_t *)metadata, strlen(metadata)}, &object, err));
    spw_status status = SPW_OK;
    const char *key;
    json_t *value;
    json_object_foreach(object, key, value) {
        if (!json_is_string(value))
            status = FAIL(err, SPW_FORMAT, "the metadata entry \"%s\" is not a string", key);
    }
    json_decref(object);
    return status;
}

spw_status manifest_add_shard(manifest *m, const char *name, const char *metadata, spw_error *err) {
    if (!is_plain_name(name) || !text_ends_with(name, ".safetensors"))
        return FAIL(err, SPW_FORMAT, "\"%s\" is not the name of a .safetensors file in the folder",
                    name);
    if (m->shard_count == MAX_SHARDS)
        return FAIL(err, SPW_FORMAT, "there are more shards than the limit of %d", MAX_SHARDS);
    for (size_t i = 0; i < m->shard_count; i++)
        if (strcmp(m->shards[i].name, name) == 0)
            return FAIL(err, SPW_FORMAT, "the shard %s is listed twice", name);
    TRY(count_description(m, strlen(metadata), err));
    TRY(check_metadata(metadata, err));
    if (!ARRAY_RESERVE(m->shards, m->shard_capacity, m->shard_count))
        return FAIL_MEMORY(err);
    shard_info *shard = &m->shards[m->shard_count++];
    *shard = (shard_info){strdup(name), strdup(metadata)};
    return shard->name && shard->metadata ? SPW_OK : FAIL_MEMORY(err);
}

static spw_status measure(const char *name, const dtype *type, const uint64_t *shape, size_t rank,
                          uint64_t *bytes, spw_error *err) {
    uint64_t bits = type->bits;
    bool overflow = false, empty = false;
    for (size_t i = 0; i < rank; i++) {
        if (shape[i] > INT64_MAX)
            return FAIL(err, SPW_FORMAT, "tensor \"%s\" has an impossible shape", name);
        empty |= shape[i] == 0;
        overflow |= __builtin_mul_overflow(bits, shape[i], &bits);
    }
    if (!empty && (overflow || bits / 8 > MAX_MODEL_BYTES))
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" is above the limit of 16 TiB", name);
    if (bits % 8)
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" does not fill a whole number of bytes", name);
    *bytes = bits / 8;
    return SPW_OK;
}

spw_status manifest_add_tensor(manifest *m, const char *name, const dtype *type,
                               const uint64_t *shape, size_t rank, size_t shard, spw_error *err) {
    size_t length = strlen(name);
    if (length > MAX_TENSOR_NAME)
        return FAIL(err, SPW_FORMAT, "a tensor's name is above the limit of %d bytes",
                    MAX_TENSOR_NAME);
    if (!text_is_utf8(name, length) || strcmp(name, "__metadata__") == 0)
        return FAIL(err, SPW_FORMAT, "\"%s\" cannot be a tensor's name", name);
    if (rank > MAX_RANK)
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" has more dimensions than the limit of %d", name,
                    MAX_RANK);
    if (m->tensor_count == MAX_TENSORS)
        return FAIL(err, SPW_FORMAT, "there are more tensors than the limit of %d", MAX_TENSORS);
    if (shard >= m->shard_count)
        return FAIL(err, SPW_FORMAT, "tensor \"%s\" is in a shard that is not listed", name);
    uint64_t bytes;
    TRY(measure(name, type, shape, rank, &bytes, err));
    if (bytes > MAX_MODEL_BYTES - m->tensor_bytes)
        return FAIL(err, SPW_FORMAT, "the model is above the limit of 16 TiB");
    TRY(count_description(m, length + rank * sizeof *shape, err));
    if (!ARRAY_RESERVE(m->tensors, m->tensor_capacity, m->tensor_count))
        return FAIL_MEMORY(err);
    m->tensor_bytes += bytes;
    tensor_info *tensor = &m->tensors[m->tensor_count++];
    *tensor = (tensor_info){.name = strdup(name),
                            .type = type,
                            .shape = copy_of(shape, rank * sizeof *shape),
                            .rank = (uint32_t)rank,
                            .shard = (uint32_t)shard,
                            .bytes = bytes};
    return tensor->name && tensor->shape ? SPW_OK : FAIL_MEMORY(err);
}

spw_status manifest_list_file(manifest *m, const char *name, uint64_t size, hash128 hash,
                              spw_error *err) {
    const char *leaf =
        text_starts_with(name, TEMPLATE_FOLDER "/") ? name + sizeof TEMPLATE_FOLDER : name;
    if (!is_plain_name(leaf) || is_weights_file_name(leaf) || strcmp(leaf, TEMPLATE_FOLDER) == 0)
        return FAIL(err, SPW_FORMAT, "\"%s\" cannot be the name of a config or tokenizer file",
                    name);
    if (m->file_count == MAX_SIDE_FILES || size > MAX_SIDE_BYTES - m->side_bytes)
        return FAIL(err, SPW_FORMAT,
                    "with %s, the files beside the weights pass the limit of %d files or %d MiB",
                    name, MAX_SIDE_FILES, (int)(MAX_SIDE_BYTES / MIB));
    if (!ARRAY_RESERVE(m->files, m->file_capacity, m->file_count))
        return FAIL_MEMORY(err);
    m->side_bytes += size;
    side_file *added = &m->files[m->file_count++];
    *added = (side_file){.name = strdup(name), .size = size, .hash = hash};
    return added->name ? SPW_OK : FAIL_MEMORY(err);
}

static spw_status fill_file(side_file *f, const uint8_t *data, spw_error *err) {
    f->data = copy_of(data, f->size);
    return f->data ? SPW_OK : FAIL_MEMORY(err);
}

spw_status manifest_add_file(manifest *m, const char *name, slice contents, spw_error *err) {
    hash128 hash = hash_bytes(contents.data, contents.size, 0);
    TRY(manifest_list_file(m, name, contents.size, hash, err));
    return fill_file(&m->files[m->file_count - 1], contents.data, err);
}

static spw_status sort_unique(void *items, size_t count, size_t size, const char *what,
                              spw_error *err) {
    if (count > 1)
        qsort(items, count, size, by_name);
    for (size_t i = 1; i < count; i++) {
        const void *item = (const char *)items + i * size;
        if (by_name((const char *)item - size, item) == 0)
            return FAIL(err, SPW_FORMAT, "%s \"%s\" appears twice", what, *(char *const *)item);
    }
    return SPW_OK;
}

/* An index names a shard only through its tensors, so an empty one would be lost on saving. */
static spw_status check_shards(const manifest *m, spw_error *err) {
    if (m->shard_count == 0)
        return FAIL(err, SPW_FORMAT, "no weights file is listed");
    bool used[MAX_SHARDS] = {0};
    for (size_t i = 0; i < m->tensor_count; i++)
        used[m->tensors[i].shard] = true;
    for (size_t i = 0; manifest_is_sharded(m) && i < m->shard_count; i++)
        if (!used[i])
            return FAIL(err, SPW_FORMAT, "the shard %s holds no tensor", m->shards[i].name);
    return SPW_OK;
}

static bool has_scale(const manifest *m, const tensor_info *tensor) {
    if (!dtype_is_code(tensor->type))
        return false;
    char name[MAX_TENSOR_NAME + sizeof "_scale"];
    snprintf(name, sizeof name, "%s_scale", tensor->name);
    return manifest_tensor(m, name) != NULL;
}

bool manifest_has_integer_weights(const manifest *m) {
    for (size_t i = 0; i < m->tensor_count; i++)
        if (m->tensors[i].has_scale)
            return true;
    return false;
}

spw_status manifest_seal(manifest *m, spw_error *err) {
    TRY(check_shards(m, err));
    TRY(sort_unique(m->tensors, m->tensor_count, sizeof *m->tensors, "tensor", err));
    TRY(sort_unique(m->files, m->file_count, sizeof *m->files, "file", err));
    uint64_t chunks = 0;
    for (size_t i = 0; i < m->tensor_count; i++) {
        m->tensors[i].has_scale = has_scale(m, &m->tensors[i]);
        m->tensors[i].first_chunk = chunks;
        chunks += (m->tensors[i].bytes + CHUNK_BYTES - 1) / CHUNK_BYTES;
    }
    return SPW_OK;
}

static spw_status copy_files(manifest *out, const manifest *from, spw_error *err) {
    for (size_t i = 0; i < from->file_count; i++) {
        const side_file *f = &from->files[i];
        TRY(manifest_list_file(out, f->name, f->size, f->hash, err));
        if (f->data)
            TRY(fill_file(&out->files[out->file_count - 1], f->data, err));
    }
    return SPW_OK;
}

/* A lone file replaces only the base's weights. It keeps the base's side files and, if neither is
 * sharded, its file name: loaders look for adapter_model.safetensors beside an adapter's config. */
static spw_status inherit_folder(manifest *m, const manifest *base, spw_error *err) {
    m->lone_file = base->lone_file;
    if (!manifest_is_sharded(base) && !manifest_is_sharded(m)) {
        char *name = strdup(base->shards[0].name);
        if (!name)
            return FAIL_MEMORY(err);
        free(m->shards[0].name);
        m->shards[0].name = name;
    }
    return copy_files(m, base, err);
}

spw_status manifest_inherit_files(manifest *m, const manifest *base, spw_error *err) {
    if (m->lone_file && base)
        return inherit_folder(m, base, err);
    for (size_t i = 0; i < m->file_count; i++) {
        side_file *f = &m->files[i];
        if (f->data)
            continue;
        const side_file *old = manifest_file_like(base, f);
        if (!old || !old->data)
            return FAIL(err, SPW_MISMATCH,
                        "the delta leaves %s to its base, where it is missing or different: "
                        "restore it from the folder that the delta was made against",
                        f->name);
        TRY(fill_file(f, old->data, err));
    }
    return SPW_OK;
}

spw_status manifest_check_nothing_is_lost(const manifest *parent, const manifest *next,
                                          spw_error *err) {
    size_t lost = 0;
    char names[256] = "";
    for (size_t i = 0; i < parent->tensor_count; i++) {
        size_t used = strlen(names);
        if (!manifest_tensor(next, parent->tensors[i].name) && lost++ < 3)
            snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "",
                     parent->tensors[i].name);
    }
    if (lost == 0)
        return SPW_OK;
    if (strstr(names, ".weight_scale"))
        return FAIL(err, SPW_INVALID,
                    "this version lacks %zu of its parent's tensors, among them the scales of "
                    "quantized weights: quantize it too (--quantize, or quantize=), or start a new "
                    "hub folder",
                    lost);
    return FAIL(err, SPW_INVALID,
                "this version lacks %zu of its parent's tensors (%s%s): allow their removal if "
                "that is meant (--allow-removal, or allow_removal)",
                lost, names, lost > 3 ? ", ..." : "");
}

static spw_status copy_parts(manifest *out, const manifest *from, spw_error *err) {
    for (size_t i = 0; i < from->shard_count; i++)
        TRY(manifest_add_shard(out, from->shards[i].name, from->shards[i].metadata, err));
    for (size_t i = 0; i < from->tensor_count; i++) {
        const tensor_info *t = &from->tensors[i];
        TRY(manifest_add_tensor(out, t->name, t->type, t->shape, t->rank, t->shard, err));
    }
    TRY(copy_files(out, from, err));
    return manifest_seal(out, err);
}

spw_status manifest_copy(manifest *out, const manifest *from, spw_error *err) {
    *out = (manifest){.lone_file = from->lone_file};
    spw_status status = copy_parts(out, from, err);
    if (status != SPW_OK)
        manifest_free(out);
    return status;
}

void manifest_free(manifest *m) {
    for (size_t i = 0; i < m->tensor_count; i++) {
        free(m->tensors[i].name);
        free(m->tensors[i].shape);
    }
    for (size_t i = 0; i < m->shard_count; i++) {
        free(m->shards[i].name);
        free(m->shards[i].metadata);
    }
    for (size_t i = 0; i < m->file_count; i++) {
        free(m->files[i].name);
        free(m->files[i].data);
    }
    free(m->tensors);
    free(m->shards);
    free(m->files);
    *m = (manifest){0};
}

static const void *find_named(const void *items, size_t count, size_t size, const char *name) {
    return count ? bsearch((const void *)&name, items, count, size, by_name) : NULL;
}

const tensor_info *manifest_tensor(const manifest *m, const char *name) {
    return find_named(m->tensors, m->tensor_count, sizeof *m->tensors, name);
}

const tensor_info *manifest_tensor_like(const manifest *m, const tensor_info *like) {
    const tensor_info *found = m ? manifest_tensor(m, like->name) : NULL;
    bool same = found && found->type == like->type && found->rank == like->rank &&
                memcmp(found->shape, like->shape, like->rank * sizeof *like->shape) == 0;
    return same ? found : NULL;
}

const side_file *manifest_file_like(const manifest *m, const side_file *like) {
    const side_file *found =
        m ? find_named(m->files, m->file_count, sizeof *m->files, like->name) : NULL;
    return found && found->size == like->size && found->hash == like->hash ? found : NULL;
}

bool manifest_same_layout(const manifest *a, const manifest *b) {
    bool same = a->shard_count == b->shard_count && a->tensor_count == b->tensor_count &&
                a->file_count == b->file_count;
    for (size_t i = 0; same && i < a->shard_count; i++)
        same = strcmp(a->shards[i].name, b->shards[i].name) == 0 &&
               strcmp(a->shards[i].metadata, b->shards[i].metadata) == 0;
    for (size_t i = 0; same && i < a->tensor_count; i++)
        same =
            manifest_tensor_like(b, &a->tensors[i]) && a->tensors[i].shard == b->tensors[i].shard;
    for (size_t i = 0; same && i < a->file_count; i++)
        same = manifest_file_like(b, &a->files[i]) != NULL;
    return same;
}

void tensor_describe(const tensor_info *tensor, buffer *out) {
    buffer_put_text(out, tensor->name);
    buffer_put_text(out, tensor->type->name);
    buffer_put_varint(out, tensor->rank);
    for (size_t i = 0; i < tensor->rank; i++)
        buffer_put_varint(out, tensor->shape[i]);
}
