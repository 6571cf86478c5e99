/* Checks that blocks, in whatever order they come, cover each tensor exactly once. */
#pragma once

#include "codec/block.h"

/* The most separate ranges in one tensor. Adjacent blocks merge into one range. */
#define MAX_OPEN_RANGES 16384

typedef struct {
    const manifest *manifest;
    struct covered_ranges *tensors;
} coverage;

spw_status coverage_open(coverage *c, const manifest *m, spw_error *err);
spw_status coverage_add(coverage *c, const block *b, spw_error *err);
/* Whether the block's range is covered in `tensor`, which belongs to the coverage's manifest. */
bool coverage_has(const coverage *c, const tensor_info *tensor, const block *b);
spw_status coverage_check_complete(const coverage *c, spw_error *err);
void coverage_close(coverage *c);
