/* Reads a whole delta file without its base: checks it, and counts what is in it. */
#pragma once

#include "codec/block.h"
#include "codec/header.h"

typedef struct {
    uint64_t changed;
    uint64_t bytes; /* its blocks, with their headers */
    uint64_t blocks[BLOCK_ENCODINGS];
} tensor_survey;

typedef struct {
    delta_header header;
    spw_delta_stats stats;
    uint64_t segments;
    tensor_survey *tensors;
} delta_survey;

/* Errors name the path. */
spw_status survey_delta(const char *path, delta_survey *out, spw_error *err);
/* Like survey_delta(), and reports the bytes read to `work`, which can cancel it. */
spw_status survey_delta_watched(const char *path, progress *work, delta_survey *out,
                                spw_error *err);
void survey_free(delta_survey *survey);

/* Reads the header record that comes next. */
spw_status delta_read_header(delta_reader *in, delta_header *out, spw_error *err);
