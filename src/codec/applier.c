#include "codec/applier.h"

#include "codec/header.h"
#include "codec/tally.h"

#include <stdlib.h>

#define BATCH_BLOCKS 256
#define FILE_BATCH_SEGMENTS 16
#define FILE_BATCH_BYTES (16 * MIB)

typedef struct {
    block block;
    const tensor_info *old; /* the base's tensor, if it has a matching one */
    range_hasher hasher;
    bool ends_segment;
    uint64_t segment_check;
} task;

struct applier {
    applier_config config;
    tally tally;
    spw_delta_stats stats;
    uint64_t check; /* of the current segment so far */
    task tasks[BATCH_BLOCKS];
    size_t task_count;
};

spw_status applier_open(const applier_config *config, applier **out, spw_error *err) {
    applier *a = calloc(1, sizeof *a);
    if (!a)
        return FAIL_MEMORY(err);
    a->config = *config;
    a->stats = (spw_delta_stats){.size = sizeof a->stats,
                                 .dense_bytes = config->target->manifest.tensor_bytes};
    spw_status status = tally_open(&a->tally, &config->target->manifest, err);
    if (status == SPW_OK)
        *out = a;
    else
        applier_close(a);
    return status;
}

void applier_close(applier *a) {
    if (a)
        tally_close(&a->tally);
    free(a);
}

static spw_status apply_task(void *context, size_t index, unsigned worker, spw_error *err) {
    applier *a = context;
    const applier_config *config = &a->config;
    block_coder *coder = &config->codec->coders[worker];
    task *t = &a->tasks[index];
    const block *b = &t->block;
    const uint64_t offset = block_offset(b), size = block_bytes(b);

    const tensor_place *place = model_place(config->target, b->tensor);
    uint8_t *data = place->memory ? place->memory + offset : coder->base;
    if (b->encoding != BLOCK_DENSE) {
        const uint8_t *base;
        TRY(model_view(config->base, t->old, offset, size, data, &base, err));
        if (base != data)
            memcpy(data, base, size);
    }
    bool undoable = config->undo && place->borrowed;
    t->hasher = hasher_start(b->tensor, offset, data, size);
    spw_status decoded = block_decode(coder, b, data, undoable, &t->hasher, err);
    if (decoded == SPW_FORMAT)
        error_prefix(err, "tensor \"%s\"", b->tensor->name);
    if (undoable)
        TRY(journal_add(config->undo, b, coder, data, err));
    TRY(decoded);
    if (config->base == config->target && b->encoding == BLOCK_SAME)
        return SPW_OK;
    return model_write(config->target, b->tensor, offset, data, size, err);
}

static spw_status run_batch(applier *a, spw_error *err) {
    size_t count = a->task_count;
    a->task_count = 0;
    TRY(pool_run(a->config.codec->workers, count, apply_task, a, err));
    uint64_t bytes = 0;
    for (const task *t = a->tasks; t < a->tasks + count; t++) {
        a->tally.sum += t->hasher.whole;
        a->stats.elements += t->block.length;
        a->stats.changed += t->block.changed;
        bytes += block_bytes(&t->block);
        a->check += segment_check_of(&t->hasher);
        if (!t->ends_segment)
            continue;
        if (a->check != t->segment_check)
            return FAIL(err, SPW_MISMATCH,
                        "the weights came out wrong at or before tensor \"%s\": the base has "
                        "changed, or the delta is faulty",
                        t->block.tensor->name);
        a->check = 0;
    }
    return progress_add(a->config.progress, bytes, err);
}

static spw_status queue_segment(applier *a, slice record, spw_error *err) {
    const model *base = a->config.base;
    segment_reader segment;
    TRY(segment_open(&segment, &a->config.target->manifest, record, err));
    a->stats.delta_bytes += record.size;
    while (segment_has_more(&segment)) {
        if (a->task_count == BATCH_BLOCKS)
            TRY(run_batch(a, err));
        task *t = &a->tasks[a->task_count];
        TRY(segment_next(&segment, &t->block, err));
        t->old = base ? manifest_tensor_like(&base->manifest, t->block.tensor) : NULL;
        if (!t->old && t->block.encoding != BLOCK_DENSE)
            return FAIL(err, SPW_FORMAT, "tensor \"%s\" is coded against a base that lacks it",
                        t->block.tensor->name);
        TRY(tally_claim(&a->tally, &t->block, err));
        t->ends_segment = !segment_has_more(&segment);
        t->segment_check = segment.check;
        a->task_count++;
    }
    return SPW_OK;
}

spw_status applier_feed(applier *a, const slice *records, size_t count, spw_error *err) {
    for (size_t i = 0; i < count; i++)
        TRY(queue_segment(a, records[i], err));
    return run_batch(a, err);
}

static spw_status feed_file(applier *a, delta_reader *in, buffer *loaded, spw_digest *expected,
                            spw_error *err) {
    for (record_kind kind = RECORD_SEGMENT;;) {
        slice records[FILE_BATCH_SEGMENTS];
        size_t count = 0;
        buffer_clear(loaded);
        while (kind != RECORD_TRAILER && count < FILE_BATCH_SEGMENTS &&
               loaded->size < FILE_BATCH_BYTES && (count == 0 || delta_reader_is_ready(in))) {
            size_t start = loaded->size;
            TRY(delta_reader_next(in, loaded, &kind, err));
            records[count++].size = loaded->size - start;
        }
        /* The buffer may move as it grows, so pointers into it are taken only now. */
        for (size_t i = 0, start = 0; i < count; start += records[i++].size)
            records[i].data = loaded->data + start;
        TRY(applier_feed(a, records, count - (kind == RECORD_TRAILER), err));
        if (kind == RECORD_TRAILER)
            return trailer_read(records[count - 1], expected, err);
    }
}

spw_status applier_feed_file(applier *a, delta_reader *in, spw_digest *expected, spw_error *err) {
    buffer loaded = {0};
    spw_status status = feed_file(a, in, &loaded, expected, err);
    buffer_free(&loaded);
    return status;
}

spw_status applier_finish(applier *a, const spw_digest *expected, spw_delta_stats *stats,
                          spw_error *err) {
    TRY(tally_finish(&a->tally, a->config.target, &a->stats.digest, err));
    if (expected && !digest_equal(expected, &a->stats.digest))
        return FAIL(err, SPW_MISMATCH, "the result has digest %s, and the delta promises %s",
                    digest_hex(&a->stats.digest).text, digest_hex(expected).text);
    if (stats)
        *stats = a->stats;
    return SPW_OK;
}
