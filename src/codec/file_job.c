#include "codec/file_job.h"

#include "base/sized.h"
#include "base/text.h"

#include <stdio.h>
#include <sys/stat.h>

spw_status file_job_open(file_job *job, const spw_file_options *options, const char *base,
                         spw_error *err) {
    *job = (file_job){0};
    TRY(sized_read(&job->options, sizeof job->options, options, err));
    job->log = (logger){job->options.log, job->options.user};
    job->progress = (progress){.report = job->options.progress, .user = job->options.user};
    if (base)
        TRY(checkpoint_open(&job->base, base, &job->log, err));
    job->progress.total = job->base.manifest.tensor_bytes;
    return codec_open(&job->codec, job->options.threads, err);
}

spw_status file_job_digest_base(file_job *job, spw_error *err) {
    return digest_model(&job->base, job->codec.workers, &job->progress, &job->base_digest, err);
}

/* Whether `out` is the file called `name` in the input's folder. */
static bool is_beside(const model *input, const char *name, const char *out) {
    const char *shard = input->files[0].path;
    int folder = (int)(strlen(shard) - strlen(input->manifest.shards[0].name));
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%.*s%s", folder, shard, name) < PATH_MAX &&
           path_same_file(path, out);
}

spw_status file_job_refuse_overwrite(const model *input, const char *out, spw_error *err) {
    const manifest *m = &input->manifest;
    bool is_input = false;
    for (size_t i = 0; i < m->shard_count; i++)
        is_input |= path_same_file(input->files[i].path, out);
    for (size_t i = 0; i < m->file_count; i++)
        is_input |= is_beside(input, m->files[i].name, out);
    if (m->shard_count && !m->lone_file && text_ends_with(out, INDEX_ENDING))
        is_input |= is_beside(input, basename(out), out);
    if (is_input)
        return FAIL(err, SPW_INVALID, "%s is an input: choose another output", out);
    return SPW_OK;
}

spw_status file_job_begin_output(file_job *job, const char *out, spw_error *err) {
    TRY(output_begin(&job->output, out, err));
    /* Replacing a link such as /dev/stdout breaks it, and following one into a model cache would
     * overwrite a shared file. */
    struct stat info;
    if (lstat(job->output.target, &info) == 0 && S_ISLNK(info.st_mode))
        return FAIL(err, SPW_INVALID, "%s is a symbolic link: name a path that is not one", out);
    return SPW_OK;
}

spw_status file_job_close(file_job *job, spw_status status, spw_error *err) {
    output_discard(&job->output, status == SPW_OK ? NULL : err);
    model_free(&job->base);
    codec_close(&job->codec);
    return status;
}

spw_status spw_digest_checkpoint(const char *checkpoint, const spw_file_options *options,
                                 spw_digest *digest, spw_error *err) {
    if (!checkpoint || !digest)
        return FAIL(err, SPW_INVALID, "a checkpoint and a place for its digest are needed");
    file_job job;
    spw_status status = file_job_open(&job, options, checkpoint, err);
    if (status == SPW_OK)
        status = file_job_digest_base(&job, err);
    *digest = job.base_digest;
    return file_job_close(&job, status, err);
}
