#include "codec/replica.h"

#include <malloc.h>

spw_status replica_open(replica *r, unsigned threads, const char *scratch_folder, spw_error *err) {
    *r = (replica){.scratch_folder = scratch_folder};
    return codec_open(&r->codec, threads, err);
}

static void stop_coding(replica *r) {
    applier_close(r->applier);
    encoder_close(r->encoder);
    r->applier = NULL;
    r->encoder = NULL;
}

static void end_step(replica *r) {
    stop_coding(r);
    if (r->stepping)
        journal_close(&r->undo);
    model_free(&r->next);
    r->stepping = false;
}

void replica_clear(replica *r) {
    end_step(r);
    history_forget(&r->history);
    coverage_close(&r->held);
    model_free(&r->weights);
    r->holds_weights = false;
}

void replica_close(replica *r) {
    replica_clear(r);
    codec_close(&r->codec);
}

static spw_status allocate(const replica *r, model *out, manifest *m, const model *lender,
                           spw_error *err) {
    if (r->partial)
        return model_reserve(out, m, lender, err);
    return (r->shared ? model_share : model_allocate)(out, m, lender, err);
}

spw_status replica_begin_filling(replica *r, manifest *m, spw_error *err) {
    replica_clear(r);
    return allocate(r, &r->weights, m, NULL, err);
}

spw_status replica_end_filling(replica *r, spw_error *err) {
    TRY(digest_model(&r->weights, r->codec.workers, NULL, &r->digest, err));
    r->holds_weights = true;
    return SPW_OK;
}

static spw_status load(replica *r, const model *checkpoint, spw_error *err) {
    manifest m;
    TRY(manifest_copy(&m, &checkpoint->manifest, err));
    TRY(replica_begin_filling(r, &m, err));
    for (size_t i = 0; i < checkpoint->manifest.tensor_count; i++) {
        const tensor_info *tensor = &checkpoint->manifest.tensors[i];
        const uint8_t *data;
        TRY(model_view(checkpoint, tensor, 0, tensor->bytes, r->weights.places[i].memory, &data,
                       err));
        TRY(model_write(&r->weights, &r->weights.manifest.tensors[i], 0, data, tensor->bytes, err));
    }
    return replica_end_filling(r, err);
}

spw_status replica_load(replica *r, const model *checkpoint, spw_error *err) {
    spw_status status = load(r, checkpoint, err);
    if (status != SPW_OK)
        replica_clear(r);
    return status;
}

spw_status replica_adopt_layout(replica *r, manifest *m, spw_error *err) {
    bool same = m->tensor_count == r->weights.manifest.tensor_count;
    for (size_t i = 0; same && i < m->tensor_count; i++)
        same = manifest_tensor_like(&r->weights.manifest, &m->tensors[i]) != NULL;
    spw_status status = same ? manifest_inherit_files(m, NULL, err)
                             : FAIL(err, SPW_MISMATCH, "the layout is of other tensors");
    if (status == SPW_OK) {
        manifest old = r->weights.manifest;
        r->weights.manifest = *m;
        *m = old;
    }
    manifest_free(m);
    return status;
}

/* Takes over `*next` even on failure. */
static spw_status begin_step(replica *r, manifest *next, bool has_base, spw_error *err) {
    spw_status status = manifest_inherit_files(next, has_base ? &r->weights.manifest : NULL, err);
    const model *lender = r->holds_weights ? &r->weights : NULL;
    if (status == SPW_OK)
        status = allocate(r, &r->next, next, lender, err);
    manifest_free(next);
    TRY(status);
    journal_open(&r->undo, change_budget(&r->next.manifest), r->scratch_folder);
    r->stepping = true;
    return SPW_OK;
}

spw_status replica_begin_applying(replica *r, slice record, spw_error *err) {
    delta_header header;
    TRY(header_read(record, &header, err));
    if (header.has_base && !(r->holds_weights && digest_equal(&header.base, &r->digest))) {
        manifest_free(&header.manifest);
        return FAIL(err, SPW_MISMATCH, "wrong base: the delta needs digest %s, not %s",
                    digest_hex(&header.base).text,
                    r->holds_weights ? digest_hex(&r->digest).text : "an empty model");
    }
    TRY(begin_step(r, &header.manifest, header.has_base, err));
    if (r->drafts_patches)
        r->undo.draft_room = draft_budget(&r->next.manifest);
    applier_config config = {.codec = &r->codec,
                             .base = header.has_base ? &r->weights : NULL,
                             .target = &r->next,
                             .undo = r->without_undo ? NULL : &r->undo};
    return applier_open(&config, &r->applier, err);
}

spw_status replica_check_applied(replica *r, const spw_digest *expected, spw_error *err) {
    return applier_finish(r->applier, expected, &r->stats, err);
}

spw_status replica_begin_records(replica *r, delta_reader *in, spw_error *err) {
    buffer header = {0};
    record_kind kind;
    spw_status status = delta_reader_next(in, &header, &kind, err);
    if (status == SPW_OK)
        status = replica_begin_applying(r, buffer_slice(&header), err);
    buffer_free(&header);
    return status;
}

spw_status replica_finish_records(replica *r, delta_reader *in, spw_error *err) {
    spw_digest expected;
    TRY(applier_feed_file(r->applier, in, &expected, err));
    return replica_check_applied(r, &expected, err);
}

spw_status replica_apply_records(replica *r, delta_reader *in, spw_error *err) {
    TRY(replica_begin_records(r, in, err));
    return replica_finish_records(r, in, err);
}

spw_status replica_apply_file(replica *r, const char *path, spw_error *err) {
    delta_reader in;
    TRY(delta_reader_open(&in, path, err));
    r->without_undo = true;
    spw_status status = replica_apply_records(r, &in, err);
    if (status == SPW_OK)
        replica_commit(r);
    else
        error_prefix(err, "%s", path);
    replica_abort(r);
    r->without_undo = false;
    delta_reader_close(&in);
    return status;
}

spw_status replica_begin_encoding(replica *r, const manifest *next, spw_encoding encoding,
                                  record_sink sink, spw_error *err) {
    manifest copy;
    TRY(manifest_copy(&copy, next, err));
    TRY(begin_step(r, &copy, r->holds_weights && !r->partial, err));
    encoder_config config = {.codec = &r->codec,
                             .next = &r->next.manifest,
                             .base = r->holds_weights ? &r->weights : NULL,
                             .base_digest = r->digest,
                             .held = r->partial ? &r->held : NULL,
                             .encoding = encoding,
                             .without_integers = r->without_integers,
                             .sink = sink,
                             .progress = &r->progress,
                             .copy = &r->next,
                             .undo = r->partial ? NULL : &r->undo};
    TRY(encoder_open(&config, &r->encoder, err));
    return encoder_write_header(r->encoder, err);
}

void replica_commit(replica *r) {
    if (r->partial) {
        coverage_close(&r->held);
        r->held = encoder_take_coverage(r->encoder);
        r->held.manifest = &r->weights.manifest;
    }
    stop_coding(r);
    if (r->without_undo)
        history_forget(&r->history);
    history_add_step(&r->history, &r->undo, &r->next);
    model_inherit(&r->next, &r->weights);
    r->weights = r->next;
    r->next = (model){0};
    r->digest = r->stats.digest;
    r->holds_weights = true;
    end_step(r);
#ifdef __GLIBC__
    /* Returns the journal's freed memory, since the engine needs as much to copy the patch. */
    if (r->shared)
        malloc_trim(0);
#endif
}

void replica_abort(replica *r) {
    if (r->stepping &&
        (r->partial || r->without_undo || journal_undo(&r->undo, &r->next, NULL) != SPW_OK))
        replica_clear(r);
    end_step(r);
}
