/* Checks that blocks, in whatever order they come, cover each tensor exactly once. */
#pragma once

#include "codec/block.h"

/* Blocks that touch count as one range. */
#define MAX_OPEN_RANGES 16384

typedef struct {
    const manifest *manifest;
    struct covered_ranges *tensors;
} coverage;

spw_status coverage_open(coverage *c, const manifest *m, spw_error *err);
spw_status coverage_add(coverage *c, const block *b, spw_error *err);
spw_status coverage_check_complete(const coverage *c, spw_error *err);
void coverage_close(coverage *c);
