/* The header of one .safetensors file. */
#pragma once

#include "checkpoint/model.h"

#define MAX_SAFETENSORS_HEADER 100000000

/* Adds the file to `m` as a shard called `name`, with its tensors. For each of those, appends
 * its offset in the file to `offsets`, as a u64. */
spw_status safetensors_read(const file *f, const char *name, manifest *m, buffer *offsets,
                            spw_error *err);

/* Writes the header of a shard to its new, empty file, and places its tensors behind it. */
spw_status safetensors_lay_out(model *weights, size_t shard, spw_error *err);
