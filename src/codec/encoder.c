#include "codec/encoder.h"

#include "codec/header.h"
#include "codec/tally.h"

#include <stdlib.h>

#define BATCH_BLOCKS 256
#define BATCH_BYTES (32 * MIB)

typedef struct {
    block block;
    const uint8_t *data; /* NULL if it is to be read from the source */
    uint8_t *out;
    range_hasher hasher;
} task;

struct encoder {
    encoder_config config;
    segment_writer segment;
    tally tally;
    spw_delta_stats stats;

    /* Blocks are coded a batch at a time, in parallel, then added to segments in order. */
    const model *source;
    task tasks[BATCH_BLOCKS];
    size_t task_count, output_used;
    uint8_t output[BATCH_BYTES];
};

static spw_status count_and_write(void *context, slice record, spw_error *err) {
    encoder *e = context;
    e->stats.delta_bytes += record.size;
    return e->config.sink.write(e->config.sink.context, record, err);
}

spw_status encoder_open(const encoder_config *config, encoder **out, spw_error *err) {
    if (config->encoding > SPW_DENSE)
        return FAIL(err, SPW_INVALID, "there is no encoding %u", (unsigned)config->encoding);
    encoder *e = malloc(sizeof *e);
    if (!e)
        return FAIL_MEMORY(err);
    memset(e, 0, offsetof(encoder, output));
    e->config = *config;
    e->segment.manifest = config->next;
    e->stats = (spw_delta_stats){.size = sizeof e->stats,
                                 .dense_bytes = config->next->tensor_bytes,
                                 .delta_bytes = DELTA_PREAMBLE_BYTES};
    spw_status status = tally_open(&e->tally, config->next, err);
    if (status == SPW_OK)
        *out = e;
    else
        encoder_close(e);
    return status;
}

void encoder_close(encoder *e) {
    if (!e)
        return;
    buffer_free(&e->segment.record);
    tally_close(&e->tally);
    free(e);
}

spw_status encoder_write_header(encoder *e, spw_error *err) {
    /* An encoder that holds only some ranges does not know the base's digest, so it names none. */
    const model *base = e->config.held ? NULL : e->config.base;
    buffer record = {0};
    spw_status status = header_write(&record, e->config.next, base ? &base->manifest : NULL,
                                     base ? &e->config.base_digest : NULL, err);
    if (status == SPW_OK)
        status = count_and_write(e, buffer_slice(&record), err);
    buffer_free(&record);
    return status;
}

static spw_status update_copy(const encoder_config *config, block_coder *coder, const block *b,
                              bool compared, const uint8_t *next, spw_error *err) {
    const tensor_place *place = model_place(config->copy, b->tensor);
    if (!place->borrowed || !compared)
        return model_write(config->copy, b->tensor, block_offset(b), next, block_bytes(b), err);
    uint8_t *data = place->memory + block_offset(b);
    block_overwrite(coder, data, next, b->tensor->type->width);
    return config->undo ? journal_add(config->undo, b, coder, data, err) : SPW_OK;
}

static spw_status encode_task(void *context, size_t index, unsigned worker, spw_error *err) {
    encoder *e = context;
    const encoder_config *config = &e->config;
    block_coder *coder = &config->codec->coders[worker];
    task *t = &e->tasks[index];
    block *b = &t->block;

    const uint8_t *next = t->data, *base = NULL;
    if (!next)
        TRY(model_view(e->source, &e->source->manifest.tensors[b->tensor - config->next->tensors],
                       block_offset(b), block_bytes(b), coder->next, &next, err));
    const tensor_info *old =
        config->base ? manifest_tensor_like(&config->base->manifest, b->tensor) : NULL;
    if (old && (!config->held || coverage_has(config->held, old, b)))
        TRY(model_view(config->base, old, block_offset(b), block_bytes(b), coder->base, &base,
                       err));
    b->may_be_integer = b->tensor->has_scale && !config->without_integers;
    t->hasher = hasher_start(b->tensor, block_offset(b), next, block_bytes(b));
    TRY(block_encode(coder, b, config->encoding, base, next, &t->hasher, t->out, err));
    return config->copy ? update_copy(config, coder, b, base != NULL, next, err) : SPW_OK;
}

static spw_status run_batch(encoder *e, spw_error *err) {
    size_t count = e->task_count;
    e->task_count = e->output_used = 0;
    TRY(pool_run(e->config.codec->workers, count, encode_task, e, err));
    uint64_t bytes = 0;
    for (const task *t = e->tasks; t < e->tasks + count; t++) {
        e->tally.sum += t->hasher.whole;
        e->stats.elements += t->block.length;
        e->stats.changed += t->block.changed;
        bytes += block_bytes(&t->block);
        segment_add(&e->segment, &t->block, segment_check_of(&t->hasher));
        if (segment_is_full(&e->segment))
            TRY(encoder_flush(e, err));
    }
    return progress_add(e->config.progress, bytes, err);
}

static spw_status queue_range(encoder *e, const tensor_info *tensor, uint64_t first,
                              uint64_t length, const uint8_t *data, spw_error *err) {
    const size_t grid = block_max_length(tensor->type);
    for (uint64_t at = first, end = first + length; at < end;) {
        block b = {.tensor = tensor, .first = at, .length = min_u64(grid - at % grid, end - at)};
        if (e->task_count == BATCH_BLOCKS || e->output_used + block_payload_limit(&b) > BATCH_BYTES)
            TRY(run_batch(e, err));
        TRY(tally_claim(&e->tally, &b, err));
        e->tasks[e->task_count++] =
            (task){.block = b,
                   .data = data ? data + (at - first) * tensor->type->width : NULL,
                   .out = e->output + e->output_used};
        e->output_used += block_payload_limit(&b);
        at += b.length;
    }
    return SPW_OK;
}

spw_status encoder_put(encoder *e, const tensor_info *tensor, uint64_t first, uint64_t length,
                       const uint8_t *data, spw_error *err) {
    if (first > tensor_length(tensor) || length > tensor_length(tensor) - first)
        return FAIL(err, SPW_INVALID, "the range lies outside tensor \"%s\"", tensor->name);
    TRY(queue_range(e, tensor, first, length, data, err));
    return run_batch(e, err);
}

spw_status encoder_put_model(encoder *e, const model *weights, spw_error *err) {
    e->source = weights;
    const manifest *m = e->config.next;
    for (size_t i = 0; i < m->tensor_count; i++)
        TRY(queue_range(e, &m->tensors[i], 0, tensor_length(&m->tensors[i]), NULL, err));
    return run_batch(e, err);
}

spw_status encoder_flush(encoder *e, spw_error *err) {
    return segment_flush(&e->segment, &(record_sink){count_and_write, e}, err);
}

coverage encoder_take_coverage(encoder *e) {
    coverage taken = e->tally.covered;
    e->tally.covered = (coverage){0};
    return taken;
}

spw_status encoder_finish(encoder *e, spw_delta_stats *stats, spw_error *err) {
    TRY(tally_finish(&e->tally, e->config.copy, &e->stats.digest, err));
    TRY(encoder_flush(e, err));
    buffer *record = &e->segment.record;
    TRY(trailer_write(record, &e->stats.digest, err));
    TRY(count_and_write(e, buffer_slice(record), err));
    *stats = e->stats;
    return SPW_OK;
}

spw_status encode_model(const encoder_config *config, const model *weights, spw_delta_stats *stats,
                        spw_error *err) {
    encoder *e;
    TRY(encoder_open(config, &e, err));
    spw_status status = encoder_write_header(e, err);
    if (status == SPW_OK)
        status = encoder_put_model(e, weights, err);
    if (status == SPW_OK)
        status = encoder_finish(e, stats, err);
    encoder_close(e);
    return status;
}

spw_status encode_to_file(encoder_config config, const model *weights, const char *path,
                          spw_delta_stats *stats, spw_error *err) {
    file out;
    TRY(delta_file_create(&out, path, err));
    config.sink = delta_file_sink(&out);
    spw_status status = encode_model(&config, weights, stats, err);
    if (status == SPW_OK)
        status = file_sync(&out, err);
    file_close(&out);
    return status;
}
