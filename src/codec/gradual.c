#include "codec/gradual.h"

#include "codec/survey.h"

#include <stdlib.h>

#define SLICE_BLOCKS 256

typedef struct {
    block block, old; /* `old` has no tensor if the base lacks it */
    size_t out_at;
    uint64_t check;
} task;

struct gradual_writer {
    gradual_config config;
    snapshot weights;
    bool has_begun;

    /* The base's blocks come first, in its own order and with its own ranges. */
    bool reads_base;
    delta_reader base;
    delta_header base_header;
    buffer base_record;
    segment_reader base_segment;
    segment_cursor cursor; /* then come the tensors that it lacks */

    segment_writer segment;
    task tasks[SLICE_BLOCKS];
    size_t task_count, output_bytes;
    uint64_t weight_bytes;
    buffer output;
};

spw_status gradual_open(const gradual_config *config, gradual_writer **out, spw_error *err) {
    gradual_writer *w = calloc(1, sizeof *w);
    if (!w)
        return FAIL_MEMORY(err);
    w->config = *config;
    w->segment.manifest = config->is_excerpt ? &w->base_header.manifest : &w->weights.manifest;
    const spw_status status =
        config->is_excerpt ? SPW_OK : snapshot_open(&w->weights, config->replica, err);
    if (status == SPW_OK)
        *out = w;
    else
        gradual_close(w);
    return status;
}

void gradual_close(gradual_writer *w) {
    if (!w)
        return;
    snapshot_close(&w->weights);
    delta_reader_close(&w->base);
    manifest_free(&w->base_header.manifest);
    buffer_free(&w->base_record);
    buffer_free(&w->segment.record);
    buffer_free(&w->output);
    free(w);
}

static spw_status send_record(gradual_writer *w, spw_error *err) {
    return w->config.sink.write(w->config.sink.context, buffer_slice(&w->segment.record), err);
}

static spw_status begin(gradual_writer *w, spw_error *err) {
    const gradual_config *config = &w->config;
    w->has_begun = true;
    if (config->base) {
        TRY(delta_reader_open(&w->base, config->base, err));
        TRY(delta_read_header(&w->base, &w->base_header, err));
        w->reads_base = !config->is_excerpt || config->chosen.size;
    }
    const bool has_base = config->base && !config->is_excerpt;
    TRY(header_write(&w->segment.record, w->segment.manifest,
                     has_base ? &w->base_header.manifest : NULL,
                     has_base ? &config->base_digest : NULL, err));
    return send_record(w, err);
}

/* ---- Choosing a slice's blocks --------------------------------------------------------------- */

static bool slice_has_room(const gradual_writer *w) {
    return w->task_count < SLICE_BLOCKS && w->weight_bytes < SNAPSHOT_SLICE_BYTES;
}

static void add_task(gradual_writer *w, block b, block old) {
    w->tasks[w->task_count++] = (task){b, old, .out_at = w->output_bytes};
    w->output_bytes += block_payload_limit(&b);
    w->weight_bytes += block_bytes(&b);
}

static spw_status read_base_record(gradual_writer *w, spw_error *err) {
    record_kind kind;
    buffer_clear(&w->base_record);
    TRY(delta_reader_next(&w->base, &w->base_record, &kind, err));
    const slice record = buffer_slice(&w->base_record);
    if (kind != RECORD_TRAILER)
        return segment_open(&w->base_segment, &w->base_header.manifest, record, err);
    spw_digest found;
    w->reads_base = false;
    TRY(trailer_read(record, &found, err));
    return digest_equal(&found, &w->config.base_digest)
               ? SPW_OK
               : FAIL(err, SPW_FORMAT, "it holds other weights");
}

/* The blocks point into the record, so a slice takes from only one. */
static spw_status choose_from_base(gradual_writer *w, spw_error *err) {
    if (!segment_has_more(&w->base_segment))
        TRY(read_base_record(w, err));
    while (segment_has_more(&w->base_segment) && slice_has_room(w)) {
        block old;
        TRY(segment_next(&w->base_segment, &old, err));
        if (old.encoding != BLOCK_DENSE)
            return FAIL(err, SPW_FORMAT, "it is not an anchor");
        block b = old;
        b.tensor = manifest_tensor_like(w->segment.manifest, old.tensor);
        const size_t index = (size_t)(old.tensor - w->base_header.manifest.tensors);
        if (w->config.is_excerpt ? bit_is_set(w->config.chosen, index) : b.tensor != NULL)
            add_task(w, b, old);
    }
    return SPW_OK;
}

/* False once every block has been chosen. An excerpt's snapshot is empty, so it has none. */
static bool choose_the_rest(gradual_writer *w) {
    for (block b; slice_has_room(w);) {
        if (!next_block(&w->weights.manifest, &w->cursor, &b))
            return false;
        if (!w->config.base || !manifest_tensor_like(&w->base_header.manifest, b.tensor))
            add_task(w, b, (block){0});
    }
    return true;
}

/* ---- Coding them ----------------------------------------------------------------------------- */

static spw_status code_block(void *context, size_t index, unsigned worker, spw_error *err) {
    gradual_writer *w = context;
    block_coder *coder = &w->config.replica->codec.coders[worker];
    task *t = &w->tasks[index];
    block *b = &t->block;
    const size_t hashed_bytes = w->config.is_excerpt ? block_bytes(b) : 0;
    range_hasher hasher = hasher_start(b->tensor, block_offset(b), coder->base, hashed_bytes);
    if (t->old.tensor)
        TRY(block_decode(coder, &t->old, coder->base, false, &hasher, err));
    if (!w->config.is_excerpt) {
        const uint8_t *next;
        TRY(snapshot_view(&w->weights, b, coder->next, &next, err));
        b->may_be_integer = b->tensor->has_scale && w->config.with_integers;
        hasher = hasher_start(b->tensor, block_offset(b), next, block_bytes(b));
        TRY(block_encode(coder, b, SPW_ADAPTIVE, t->old.tensor ? coder->base : NULL, next, &hasher,
                         w->output.data + t->out_at, err));
    }
    t->check = segment_check_of(&hasher);
    return SPW_OK;
}

static spw_status code_slice(gradual_writer *w, spw_error *err) {
    buffer_clear(&w->output);
    if (w->output_bytes && !buffer_extend(&w->output, w->output_bytes))
        return FAIL_MEMORY(err);
    TRY(pool_run(w->config.replica->codec.workers, w->task_count, code_block, w, err));
    for (const task *t = w->tasks; t < w->tasks + w->task_count; t++) {
        segment_add(&w->segment, &t->block, t->check);
        if (segment_is_full(&w->segment))
            TRY(segment_flush(&w->segment, &w->config.sink, err));
    }
    return SPW_OK;
}

spw_status gradual_continue(gradual_writer *w, bool *finished, spw_error *err) {
    *finished = false;
    if (!w->has_begun)
        TRY(begin(w, err));
    w->task_count = w->output_bytes = w->weight_bytes = 0;
    if (w->reads_base) {
        TRY(choose_from_base(w, err));
        return code_slice(w, err);
    }
    const bool has_more = choose_the_rest(w);
    TRY(code_slice(w, err));
    if (has_more)
        return SPW_OK;
    TRY(segment_flush(&w->segment, &w->config.sink, err));
    TRY(trailer_write(&w->segment.record,
                      w->config.is_excerpt ? &w->config.base_digest : &w->weights.digest, err));
    TRY(send_record(w, err));
    *finished = true;
    return SPW_OK;
}
