#include "client/base_model.h"

#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/matching.h"
#include "codec/survey.h"
#include "delivery/joining.h"

#include <stdio.h>

/* A download is judged each time that it has run for a tenth of the hub's time, within limits. */
#define JUDGE_SHARE 10
#define LEAST_JUDGED_MS 15000
#define MOST_JUDGED_MS 120000
#define UNMEASURED_HUB_BANDWIDTH 1000000

const char *base_model_checkpoint(const base_model *b) {
    return b->seed ? b->seed : b->fetch == FETCH_DONE ? b->fetched : NULL;
}

void base_model_describe(const base_model *b, msg_need *need) {
    need->base = base_model_checkpoint(b)  ? BASE_AT_HAND
                 : b->fetch == FETCH_NEVER ? BASE_UNAVAILABLE
                                           : BASE_FETCHABLE;
    need->lacking = buffer_slice(&b->lacking);
}

void base_model_reject(base_model *b, const char *why) {
    buffer_free(&b->lacking);
    if (b->seed) {
        log_line(b->log, "the seed is no recent version, nor the run's base model: %s", why);
        b->seed = NULL;
        return;
    }
    log_line(b->log, "using the hub in place of the base model %s: %s", b->wanted.repository, why);
    b->fetch = FETCH_NEVER;
}

void base_model_forget(base_model *b) {
    buffer_free(&b->lacking);
    b->seed = NULL;
    b->fetch = FETCH_NEVER;
}

/* ---- The caller's download ------------------------------------------------------------------- */

static void ask_caller(base_model *b, const transfer *t, int64_t now) {
    const msg_offer *offer = &t->offer;
    const uint64_t bandwidth = max_u64(offer->hub_bandwidth, t->bandwidth);
    b->fetch = FETCH_WANTED;
    b->wanted = (spw_base){.dense_bytes = offer->dense_bytes};
    snprintf(b->wanted.repository, sizeof b->wanted.repository, "%s", offer->origin.repository);
    snprintf(b->wanted.revision, sizeof b->wanted.revision, "%s", offer->origin.revision);
    b->hub_seconds =
        (double)offer->anchor_bytes / (double)(bandwidth ? bandwidth : UNMEASURED_HUB_BANDWIDTH);
    b->judged_at = now;
    b->bytes = b->total = b->judged_bytes = 0;
    log_line(b->log, "joining: fetching the base model %s from Hugging Face", b->wanted.repository);
}

static void judge_download(base_model *b, int64_t now) {
    const int64_t elapsed = now - b->judged_at;
    if (elapsed < LEAST_JUDGED_MS ||
        (elapsed < MOST_JUDGED_MS && (double)elapsed < 1000 * b->hub_seconds / JUDGE_SHARE))
        return;
    const uint64_t gained = b->bytes - min_u64(b->bytes, b->judged_bytes);
    const uint64_t rate = gained * 1000 / (uint64_t)elapsed;
    b->judged_at = now;
    b->judged_bytes = b->bytes;
    if (base_is_quicker(b->total - b->bytes, (double)rate, b->hub_seconds))
        return;
    char why[128];
    snprintf(why, sizeof why, "it is slower, at %s a second", human_bytes(rate).text);
    base_model_reject(b, why);
}

bool base_model_must_wait(base_model *b, const transfer *t, int64_t now) {
    if (b->seed || b->fetch == FETCH_NEVER || b->fetch == FETCH_DONE)
        return false;
    if (parcel_failed(t->parcel))
        b->fetch = FETCH_POSSIBLE;
    else if (!t->offer.origin.repository[0])
        b->fetch = FETCH_NEVER;
    else if (b->fetch == FETCH_POSSIBLE)
        ask_caller(b, t, now);
    else
        judge_download(b, now);
    return b->fetch == FETCH_WANTED;
}

/* ---- Loading --------------------------------------------------------------------------------- */

/* Leaves `lacking` empty if nothing is. */
static spw_status list_lacking(const manifest *wanted, const manifest *found, buffer *lacking,
                               spw_error *err) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < wanted->tensor_count; i++) {
        if (matching_tensor(found, &wanted->tensors[i]))
            continue;
        while (lacking->size <= i / 8 && !lacking->failed)
            buffer_put_u8(lacking, 0);
        TRY(buffer_status(lacking, err));
        lacking->data[i / 8] |= (uint8_t)(1 << i % 8);
        bytes += wanted->tensors[i].bytes;
    }
    if (bytes > wanted->tensor_bytes / 2)
        return FAIL(err, SPW_MISMATCH, "it lacks %s of that model's %s", human_bytes(bytes).text,
                    human_bytes(wanted->tensor_bytes).text);
    return SPW_OK;
}

static spw_status require_asked(base_model *b, const manifest *wanted, const manifest *found,
                                spw_error *err) {
    buffer asked = b->lacking;
    b->lacking = (buffer){0};
    spw_status status = list_lacking(wanted, found, &b->lacking, err);
    if (status == SPW_OK && (asked.size != b->lacking.size ||
                             (asked.size && memcmp(asked.data, b->lacking.data, asked.size) != 0)))
        status = FAIL(err, SPW_TIMEOUT, "the checkpoint lacks some tensors");
    buffer_free(&asked);
    return status;
}

static spw_status apply_excerpt(replica *r, delta_reader *excerpt, spw_error *err) {
    applier *a;
    TRY(applier_open(&(applier_config){.codec = &r->codec, .target = &r->weights}, &a, err));
    const spw_status status = applier_feed_file(a, excerpt, &(spw_digest){0}, err);
    applier_close(a);
    return status;
}

static spw_status fill(replica *r, manifest *wanted, const model *found, delta_reader *excerpt,
                       const spw_digest *digest, spw_error *err) {
    TRY(replica_begin_filling(r, wanted, err));
    const manifest *m = &r->weights.manifest;
    for (const tensor_info *t = m->tensors; t < m->tensors + m->tensor_count; t++) {
        const tensor_info *match = matching_tensor(&found->manifest, t);
        if (match)
            TRY(matching_copy(&r->weights, t, found, match, err));
    }
    TRY(apply_excerpt(r, excerpt, err));
    TRY(replica_end_filling(r, err));
    return digest_equal(&r->digest, digest)
               ? SPW_OK
               : FAIL(err, SPW_MISMATCH, "its weights are not those that the run began from");
}

spw_status base_model_load(base_model *b, const char *checkpoint, delta_reader *excerpt,
                           const spw_digest *digest, replica *r, spw_error *err) {
    delta_header header = {0};
    model found = {0};
    spw_status status = delta_read_header(excerpt, &header, err);
    if (status == SPW_OK)
        status = manifest_inherit_files(&header.manifest, NULL, err);
    if (status == SPW_OK)
        status = checkpoint_open(&found, checkpoint, NULL, err);
    if (status == SPW_OK)
        status = require_asked(b, &header.manifest, &found.manifest, err);
    if (status == SPW_OK && (status = fill(r, &header.manifest, &found, excerpt, digest, err)))
        replica_clear(r);
    manifest_free(&header.manifest);
    model_free(&found);
    return status;
}
