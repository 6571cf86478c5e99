#include "codec/segment.h"

enum {
    ENCODING_BITS = 0x0F,
    STATES_PLACE = 0x10,
    STATES_LENGTH = 0x20
};

static size_t usual_length(const tensor_info *tensor, uint64_t first) {
    return min_u64(block_max_length(tensor->type), tensor_length(tensor) - first);
}

static segment_cursor cursor_after(const manifest *m, const block *b) {
    size_t tensor = (size_t)(b->tensor - m->tensors);
    if (b->first + b->length == tensor_length(b->tensor))
        return (segment_cursor){tensor + 1, 0};
    return (segment_cursor){tensor, b->first + b->length};
}

void segment_add(segment_writer *out, const block *b, uint64_t check) {
    buffer *record = &out->record;
    if (out->weight_bytes == 0) {
        record_begin(record, RECORD_SEGMENT);
        buffer_put_u64(record, 0);
        out->cursor = (segment_cursor){0};
        out->check = 0;
    }
    size_t tensor = (size_t)(b->tensor - out->manifest->tensors);
    bool states_place = tensor != out->cursor.tensor || b->first != out->cursor.first;
    bool states_length = b->length != usual_length(b->tensor, b->first);
    buffer_put_u8(record, (uint8_t)(b->encoding | (states_place ? STATES_PLACE : 0) |
                                    (states_length ? STATES_LENGTH : 0)));
    if (states_place) {
        buffer_put_varint(record, tensor);
        buffer_put_varint(record, b->first);
    }
    if (states_length)
        buffer_put_varint(record, b->length);
    if (b->encoding != BLOCK_SAME) {
        buffer_put_varint(record, b->changed);
        buffer_put_blob(record, b->payload.data, b->payload.size);
    }
    out->cursor = cursor_after(out->manifest, b);
    out->weight_bytes += block_bytes(b);
    out->check += check;
}

spw_status segment_flush(segment_writer *out, const record_sink *sink, spw_error *err) {
    if (out->weight_bytes == 0)
        return SPW_OK;
    out->weight_bytes = 0;
    TRY(buffer_status(&out->record, err));
    element_store(out->record.data + RECORD_HEAD_BYTES, 0, 8, out->check);
    TRY(record_finish(&out->record, err));
    return sink->write(sink->context, buffer_slice(&out->record), err);
}

spw_status segment_open(segment_reader *segment, const manifest *m, slice record, spw_error *err) {
    record_kind kind;
    slice body;
    TRY(record_open(record, &kind, &body, err));
    *segment = (segment_reader){.manifest = m, .in = reader_of(body)};
    segment->check = read_u64(&segment->in);
    if (kind != RECORD_SEGMENT || !segment_has_more(segment))
        return FAIL(err, SPW_FORMAT, "the delta is damaged: a segment is empty or out of order");
    return SPW_OK;
}

static bool read_block(segment_reader *segment, unsigned tag, block *b) {
    reader *in = &segment->in;
    segment_cursor at = segment->cursor;
    if (tag & STATES_PLACE) {
        at.tensor = read_varint(in);
        at.first = read_varint(in);
    }
    if (at.tensor >= segment->manifest->tensor_count)
        return false;
    *b = (block){.tensor = &segment->manifest->tensors[at.tensor],
                 .first = at.first,
                 .encoding = tag & ENCODING_BITS};
    if (b->first >= tensor_length(b->tensor))
        return false;
    b->length = usual_length(b->tensor, b->first);
    if (tag & STATES_LENGTH)
        b->length = read_bounded(in, b->length);
    if (b->encoding != BLOCK_SAME) {
        b->changed = read_bounded(in, b->length);
        b->payload = read_blob(in);
    }
    return !in->failed && b->length && b->payload.size <= block_payload_limit(b) &&
           block_encoding_suits(b->encoding, b->tensor->type);
}

spw_status segment_next(segment_reader *segment, block *b, spw_error *err) {
    unsigned tag = read_u8(&segment->in);
    if ((tag & ~(unsigned)(STATES_PLACE | STATES_LENGTH)) >= BLOCK_ENCODINGS)
        return FAIL(err, SPW_FORMAT, "a block's encoding (tag %u) needs a newer Sparrow", tag);
    if (!read_block(segment, tag, b))
        return FAIL(err, SPW_FORMAT, "the delta is damaged: a block does not fit its tensor");
    segment->cursor = cursor_after(segment->manifest, b);
    return SPW_OK;
}
