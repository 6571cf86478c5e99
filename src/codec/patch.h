/* What an engine must write to get from the weights that it has to a replica's.
 *
 * Decoding needs the exact base and cannot be repeated, so an engine gets plain indices and new
 * values, made ready while it is still generating. */
#pragma once

#include "codec/replica.h"

/* If `whole` is false and `count` is zero, the engine's tensor is already up to date. */
typedef struct {
    bool whole;
    size_t count;
    int32_t *indices; /* ascending; one allocation with the values */
    uint8_t *values;
} tensor_patch;

/* A zeroed struct is the patch for an engine that holds nothing: every tensor is sent whole. */
typedef struct {
    tensor_patch *tensors; /* as in the replica's manifest */
    size_t count;
} patch;

/* Adds the step that the replica has checked and is about to commit. This cannot fail: a tensor
 * whose patch does not fit in memory is marked as whole. */
void patch_add_step(patch *p, replica *r);

/* Empties the patch, once the engine has written it and holds the weights that `m` describes. */
void patch_mark_written(patch *p, const manifest *m);

void patch_free(patch *p);

static inline tensor_patch patch_of_tensor(const patch *p, size_t index) {
    return p->tensors ? p->tensors[index] : (tensor_patch){.whole = true};
}
