/* Finds a model's tensors in a checkpoint that it was loaded from. Loading may drop tensors, cast
 * them, and add a prefix such as "transformer." to their names. */
#pragma once

#include "checkpoint/model.h"

/* The tensor of `source` that can become `wanted`, or NULL. */
const tensor_info *matching_tensor(const manifest *source, const tensor_info *wanted);

/* Fills a tensor of `target`, which is in RAM, from its match. A cast rounds as PyTorch's does. */
spw_status matching_copy(model *target, const tensor_info *wanted, const model *source,
                         const tensor_info *match, spw_error *err);
