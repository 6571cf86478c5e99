/* A set of weights, in RAM or in files. Different ranges may be used on different threads. */
#pragma once

#include "base/file.h"
#include "base/shared_memory.h"
#include "checkpoint/manifest.h"

typedef struct {
    uint8_t *memory; /* NULL if the tensor is at `offset` in its shard's file */
    uint64_t offset;
    shared_memory *shared; /* if not NULL, `memory` is at `offset` in it */
    bool borrowed;         /* the memory is another model's */
} tensor_place;

/* A zeroed struct is an empty model. */
typedef struct {
    manifest manifest;
    tensor_place *places; /* one per tensor */
    file *files;          /* one per shard, or NULL for a model in RAM */
} model;

/* Makes a model in RAM, taking over `*m` even on failure. A tensor that `lender` (which may be
 * NULL) also has shares its memory; the rest are uninitialised. */
spw_status model_allocate(model *out, manifest *m, const model *lender, spw_error *err);

/* Like model_allocate(), in memory that other processes can map. */
spw_status model_share(model *out, manifest *m, const model *lender, spw_error *err);

/* Like model_allocate(), but only the ranges that are later written take up RAM. */
spw_status model_reserve(model *out, manifest *m, const model *lender, spw_error *err);

/* Frees `lender`, and makes `heir` the owner of what it had borrowed. */
void model_inherit(model *heir, model *lender);

void model_free(model *weights);

static inline tensor_place *model_place(const model *weights, const tensor_info *tensor) {
    return &weights->places[tensor - weights->manifest.tensors];
}

/* Points `*data` at a range of bytes: where they lie in RAM, or else read into `scratch`. */
spw_status model_view(const model *weights, const tensor_info *tensor, uint64_t offset, size_t size,
                      uint8_t *scratch, const uint8_t **data, spw_error *err);

spw_status model_write(model *weights, const tensor_info *tensor, uint64_t offset,
                       const uint8_t *data, size_t size, spw_error *err);
