/* spw_apply(): a checkpoint and delta files to a checkpoint. */
#include "base/text.h"
#include "codec/applier.h"
#include "codec/file_job.h"
#include "codec/survey.h"

typedef struct {
    file_job job;
    bool has_base, to_file;
    /* The result so far is in `job.output`. A step that cannot be applied in place writes here. */
    pending_output step_output;
    model current;
} chain;

static spw_status check_output(const chain *c, const char *const *deltas, size_t count,
                               const char *out, spw_error *err) {
    TRY(file_job_refuse_overwrite(&c->job.base, out, err));
    for (size_t i = 0; i < count; i++)
        if (path_same_file(deltas[i], out))
            return FAIL(err, SPW_INVALID, "%s is an input: choose another output", out);
    if (c->to_file && text_ends_with(out, "/"))
        return FAIL(err, SPW_INVALID, "the result is a file, like the base, and %s is a folder",
                    out);
    if (path_exists(out) && path_is_folder(out) == c->to_file)
        return FAIL(err, SPW_INVALID, "the result is a %s, and %s exists and is not one",
                    c->to_file ? "file, like the base" : "folder", out);
    return c->to_file ? SPW_OK : folder_check_vacant(out, err);
}

static int poll_for_cancel(void *work, uint64_t done, uint64_t total) {
    (void)done, (void)total;
    return progress_add(work, 0, NULL) != SPW_OK;
}

/* Every delta is checked, and so is their order, before anything is written. */
static spw_status check_deltas(chain *c, const char *base, const char *const *deltas, size_t count,
                               spw_digest *result, spw_error *err) {
    delta_header first = {0};
    /* The total is not known yet, so this only gives the caller a chance to cancel. */
    progress checking = {.report = c->job.progress.report ? poll_for_cancel : NULL,
                         .user = &c->job.progress};
    for (size_t i = 0; i < count; i++) {
        delta_survey survey;
        TRY(survey_delta_watched(deltas[i], &checking, &survey, err));
        delta_header needs = {.has_base = survey.header.has_base, .base = survey.header.base};
        spw_digest before = *result;
        *result = survey.stats.digest;
        c->job.progress.total += survey.stats.dense_bytes;
        survey_free(&survey);
        if (i == 0)
            first = needs;
        else if (needs.has_base && !digest_equal(&needs.base, &before))
            return FAIL(err, SPW_MISMATCH,
                        "wrong base: %s needs digest %s, and %s before it leads to %s", deltas[i],
                        digest_hex(&needs.base).text, deltas[i - 1], digest_hex(&before).text);
    }
    if (!first.has_base) {
        c->job.progress.total -= c->job.base.manifest.tensor_bytes; /* it is never read */
        return SPW_OK;
    }
    if (!base)
        return FAIL(err, SPW_MISMATCH, "%s is not an anchor: it needs a base", deltas[0]);
    TRY(file_job_digest_base(&c->job, err));
    if (!digest_equal(&first.base, &c->job.base_digest))
        return FAIL(err, SPW_MISMATCH, "wrong base: %s needs digest %s, and %s has %s", deltas[0],
                    digest_hex(&first.base).text, base, digest_hex(&c->job.base_digest).text);
    return SPW_OK;
}

static spw_status run_applier(chain *c, delta_reader *in, const model *base, model *target,
                              spw_error *err) {
    applier_config config = {
        .codec = &c->job.codec, .base = base, .target = target, .progress = &c->job.progress};
    applier *a;
    spw_digest expected;
    TRY(applier_open(&config, &a, err));
    spw_status status = applier_feed_file(a, in, &expected, err);
    if (status == SPW_OK)
        status = applier_finish(a, &expected, NULL, err);
    applier_close(a);
    return status;
}

static spw_status apply_step(chain *c, delta_reader *in, delta_header *header, const char *out,
                             spw_error *err) {
    const model *held = c->current.places ? &c->current : c->has_base ? &c->job.base : NULL;
    const model *base = header->has_base ? held : NULL;
    if (!c->to_file)
        TRY(manifest_inherit_files(&header->manifest, base ? &base->manifest : NULL, err));
    if (held == &c->current && manifest_same_layout(&held->manifest, &header->manifest))
        return run_applier(c, in, base, &c->current, err);

    model next;
    TRY(output_begin(&c->step_output, out, err));
    TRY(checkpoint_create(&next, &header->manifest, c->step_output.path, c->to_file, err));
    spw_status status = run_applier(c, in, base, &next, err);
    model_free(&c->current);
    c->current = next;
    output_discard(&c->job.output, NULL);
    c->job.output = c->step_output;
    c->step_output.path[0] = '\0';
    return status;
}

static spw_status apply_file(chain *c, const char *path, const char *out, spw_error *err) {
    delta_reader in;
    delta_header header = {0};
    TRY(delta_reader_open(&in, path, err));
    spw_status status = delta_read_header(&in, &header, err);
    if (status == SPW_OK)
        status = apply_step(c, &in, &header, out, err);
    if (status == SPW_FORMAT || status == SPW_MISMATCH)
        error_prefix(err, "%s", path);
    manifest_free(&header.manifest);
    delta_reader_close(&in);
    return status;
}

static spw_status apply_chain(chain *c, const char *base, const char *const *deltas, size_t count,
                              const char *out, spw_digest *digest, spw_error *err) {
    c->has_base = base != NULL;
    c->to_file = c->job.base.manifest.lone_file;
    TRY(check_output(c, deltas, count, out, err));
    TRY(file_job_begin_output(&c->job, out, err));
    TRY(check_deltas(c, base, deltas, count, digest, err));
    for (size_t i = 0; i < count; i++)
        TRY(apply_file(c, deltas[i], out, err));
    TRY(checkpoint_sync(&c->current, c->job.output.path, err));
    return output_commit(&c->job.output, err);
}

spw_status spw_apply(const char *base, const char *const *deltas, size_t delta_count,
                     const char *out, const spw_file_options *options, spw_digest *digest,
                     spw_error *err) {
    if (!deltas || !delta_count || !out)
        return FAIL(err, SPW_INVALID, "at least one delta and an output path are needed");
    chain c = {0};
    spw_digest result = {0};
    spw_status status = file_job_open(&c.job, options, base, err);
    if (status == SPW_OK)
        status = apply_chain(&c, base, deltas, delta_count, out, &result, err);
    if (status == SPW_OK && digest)
        *digest = result;
    model_free(&c.current);
    output_discard(&c.step_output, err);
    return file_job_close(&c.job, status, err);
}
