/* spw_diff(): two checkpoints to a delta file. */
#include "base/sized.h"
#include "base/text.h"
#include "codec/encoder.h"
#include "codec/file_job.h"

/* An optimizer changes every fp32 master weight, even when few of the rounded weights change. */
static void warn_if_masters(const file_job *job, const manifest *next,
                            const spw_delta_stats *stats) {
    uint64_t compared_f32 = 0;
    for (const tensor_info *t = next->tensors; t < next->tensors + next->tensor_count; t++)
        if (t->type == dtype_named("F32") && manifest_tensor_like(&job->base.manifest, t))
            compared_f32 += tensor_length(t);
    if (compared_f32 > stats->elements / 2 && stats->changed > stats->elements / 2)
        log_line(&job->log,
                 "most of this fp32 model changed, as master weights do at every step: save both "
                 "checkpoints in the serving dtype, such as bf16, and compare those");
}

static spw_status diff(file_job *job, bool has_base, const model *next, const char *out,
                       spw_delta_stats *stats, spw_error *err) {
    TRY(file_job_refuse_overwrite(&job->base, out, err));
    TRY(file_job_refuse_overwrite(next, out, err));
    if (path_is_folder(out) || text_ends_with(out, "/"))
        return FAIL(err, SPW_INVALID, "%s is a folder, and a delta is a file", out);
    if (path_exists(out) && is_weights_file_name(out) && !text_ends_with(out, ".delta"))
        return FAIL(err, SPW_INVALID, "%s holds weights, and a delta would replace them", out);
    TRY(file_job_begin_output(job, out, err));
    job->progress.total += next->manifest.tensor_bytes;
    if (has_base)
        TRY(file_job_digest_base(job, err));
    encoder_config config = {.codec = &job->codec,
                             .next = &next->manifest,
                             .base = has_base ? &job->base : NULL,
                             .base_digest = job->base_digest,
                             .encoding = job->options.encoding,
                             .progress = &job->progress};
    TRY(encode_to_file(config, next, job->output.path, stats, err));
    warn_if_masters(job, &next->manifest, stats);
    return output_commit(&job->output, err);
}

spw_status spw_diff(const char *base, const char *next, const char *out,
                    const spw_file_options *options, spw_delta_stats *stats, spw_error *err) {
    if (!next || !out)
        return FAIL(err, SPW_INVALID, "a checkpoint and an output path are needed");
    file_job job;
    model next_model = {0};
    spw_delta_stats result;
    spw_status status = file_job_open(&job, options, base, err);
    if (status == SPW_OK)
        status = checkpoint_open(&next_model, next, &job.log, err);
    if (status == SPW_OK)
        status = diff(&job, base != NULL, &next_model, out, &result, err);
    if (status == SPW_OK)
        sized_write(stats, &result, sizeof result);
    model_free(&next_model);
    return file_job_close(&job, status, err);
}
