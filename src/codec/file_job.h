/* What the public calls on files share: their options, threads, base and output. */
#pragma once

#include "base/output.h"
#include "checkpoint/checkpoint.h"
#include "codec/block.h"

typedef struct {
    spw_file_options options;
    logger log;
    progress progress;
    codec codec;
    model base;
    spw_digest base_digest;
    pending_output output;
} file_job;

/* Opens the base, unless it is NULL. Call file_job_close() whatever happens. */
spw_status file_job_open(file_job *job, const spw_file_options *options, const char *base,
                         spw_error *err);

spw_status file_job_digest_base(file_job *job, spw_error *err);

/* Refuses an output that would replace a file of `input`. */
spw_status file_job_refuse_overwrite(const model *input, const char *out, spw_error *err);

/* Checks that `out` can be written, and begins it under a hidden name. */
spw_status file_job_begin_output(file_job *job, const char *out, spw_error *err);

/* Removes any unfinished output, and returns `status`. */
spw_status file_job_close(file_job *job, spw_status status, spw_error *err);
