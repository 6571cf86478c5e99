/* Everything about a checkpoint but its tensors' contents. */
#pragma once

#include "base/hash.h"
#include "checkpoint/dtype.h"

#define MAX_TENSORS 500000
#define MAX_TENSOR_NAME 4096
#define MAX_RANK 64
#define MAX_MODEL_BYTES (16384 * GIB)
#define MAX_SHARDS 4096
#define MAX_SIDE_FILES 1024
#define MAX_SIDE_BYTES (64 * MIB)
/* For names, shapes and metadata together. */
#define MAX_DESCRIPTION_BYTES (100 * MIB)
#define MAX_FILE_NAME 240

/* The one subfolder whose files travel with a model. */
#define TEMPLATE_FOLDER "additional_chat_templates"
#define DEFAULT_SHARD "model.safetensors"

/* Digests hash tensors in chunks of this size. */
#define CHUNK_BYTES (32 * KIB)

typedef struct {
    char *name;
    const dtype *type;
    uint64_t *shape;
    uint32_t rank;
    uint32_t shard;
    uint64_t bytes;
    uint64_t first_chunk; /* chunks are numbered through the whole model */
    bool has_scale;       /* it holds integer codes, and NAME_scale is beside it */
} tensor_info;

/* One .safetensors file. */
typedef struct {
    char *name;
    char *metadata; /* a JSON object of strings, or empty */
} shard_info;

/* A config or tokenizer file. */
typedef struct {
    char *name;
    uint64_t size;
    hash128 hash;
    uint8_t *data; /* NULL if only the hash is known */
} side_file;

/* Start from a zeroed struct, add to it, then seal it, which sorts tensors and files by name. */
typedef struct {
    tensor_info *tensors;
    shard_info *shards;
    side_file *files;
    size_t tensor_count, shard_count, file_count;
    size_t tensor_capacity, shard_capacity, file_capacity;
    uint64_t tensor_bytes, side_bytes, description_bytes;
    /* A single .safetensors file: its side files are unknown, rather than known to be absent. */
    bool lone_file;
} manifest;

spw_status manifest_add_shard(manifest *m, const char *name, const char *metadata, spw_error *err);
spw_status manifest_add_tensor(manifest *m, const char *name, const dtype *type,
                               const uint64_t *shape, size_t rank, size_t shard, spw_error *err);
/* Adds a side file without its contents. */
spw_status manifest_list_file(manifest *m, const char *name, uint64_t size, hash128 hash,
                              spw_error *err);
spw_status manifest_add_file(manifest *m, const char *name, slice contents, spw_error *err);
spw_status manifest_seal(manifest *m, spw_error *err);

/* Copies from `base` the side files whose contents `m` lacks. SPW_MISMATCH if one is missing. */
spw_status manifest_inherit_files(manifest *m, const manifest *base, spw_error *err);

/* SPW_INVALID if `next` lacks a tensor that `parent` has. */
spw_status manifest_check_nothing_is_lost(const manifest *parent, const manifest *next,
                                          spw_error *err);

spw_status manifest_copy(manifest *out, const manifest *from, spw_error *err);
void manifest_free(manifest *m);

/* These look up in a sealed manifest, and return NULL if there is no match. */
const tensor_info *manifest_tensor(const manifest *m, const char *name);
/* The tensor with the same name, dtype and shape. `m` may be NULL. */
const tensor_info *manifest_tensor_like(const manifest *m, const tensor_info *like);
/* The file with the same name and contents. `m` may be NULL. */
const side_file *manifest_file_like(const manifest *m, const side_file *like);

/* Whether the model's folder needs an index file. `m` must have at least one shard. */
static inline bool manifest_is_sharded(const manifest *m) {
    return m->shard_count > 1 || strstr(m->shards[0].name, "-of-");
}

/* Whether any tensor `has_scale`. */
bool manifest_has_integer_weights(const manifest *m);

/* Whether the two would be saved as the same files, but for the tensors' contents. */
bool manifest_same_layout(const manifest *a, const manifest *b);

/* Whether the name is that of weights or training state. Such a file is never a side file. */
bool is_weights_file_name(const char *name);

/* The tensor's length in units of its dtype's width. */
static inline uint64_t tensor_length(const tensor_info *tensor) {
    return tensor->bytes / tensor->type->width;
}

/* Appends a tensor's name, dtype and shape, as both digests and deltas spell them. */
void tensor_describe(const tensor_info *tensor, buffer *out);
