#include "codec/recode.h"

typedef struct {
    block_coder *coder;
    const model *base;
    spw_encoding encoding;
    bool with_integers;
    buffer payload;
    segment_writer writer;
} recoder;

static spw_status recode_block(recoder *r, block *b, spw_error *err) {
    const tensor_info *old = manifest_tensor_like(&r->base->manifest, b->tensor);
    if (!old || b->encoding != BLOCK_DENSE || b->changed != b->length)
        return SPW_OK;
    block_coder *coder = r->coder;
    const uint8_t *base;
    TRY(model_view(r->base, old, block_offset(b), block_bytes(b), coder->base, &base, err));
    /* Nothing is hashed here. The segment keeps its original check, which the applier verifies. */
    range_hasher idle = hasher_start(b->tensor, block_offset(b), coder->next, 0);
    TRY(block_decode(coder, b, coder->next, false, &idle, err));
    buffer_clear(&r->payload);
    if (!buffer_extend(&r->payload, block_payload_limit(b)))
        return FAIL_MEMORY(err);
    block sparse = *b;
    sparse.may_be_integer = b->tensor->has_scale && r->with_integers;
    TRY(block_encode(coder, &sparse, r->encoding, base, coder->next, &idle, r->payload.data, err));
    b->changed = sparse.changed;
    /* A segment that grew could pass the limit on records. */
    if (sparse.payload.size < b->payload.size)
        *b = sparse;
    return SPW_OK;
}

static spw_status keep_in_writer(void *context, slice record, spw_error *err) {
    (void)context, (void)record, (void)err;
    return SPW_OK;
}

static spw_status recode(recoder *r, slice record, spw_error *err) {
    segment_reader segment;
    TRY(segment_open(&segment, r->writer.manifest, record, err));
    while (segment_has_more(&segment)) {
        block b;
        TRY(segment_next(&segment, &b, err));
        TRY(recode_block(r, &b, err));
        segment_add(&r->writer, &b, 0);
    }
    r->writer.check = segment.check;
    return segment_flush(&r->writer, &(record_sink){keep_in_writer, NULL}, err);
}

spw_status segment_recode(block_coder *coder, const manifest *next, const model *base,
                          spw_encoding encoding, bool with_integers, slice record, buffer *out,
                          spw_error *err) {
    recoder r = {coder, base, encoding, with_integers,
                 .writer = {.manifest = next, .record = *out}};
    spw_status status = recode(&r, record, err);
    *out = r.writer.record;
    buffer_free(&r.payload);
    return status;
}
