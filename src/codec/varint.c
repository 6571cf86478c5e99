/* The SparrowRL paper's encoding: gaps between changes as LEB128, and the new values. */
#include "codec/encodings.h"

ALWAYS_INLINE size_t encode(const block_coder *coder, const uint8_t *next, uint8_t *payload,
                            unsigned width) {
    const size_t changed = coder->changed;
    uint8_t *out = payload + changed * width;
    for (size_t i = 0, after = 0; i < changed; i++) {
        size_t at = coder->positions[i];
        element_store(payload, i, width, element_load(next, at, width));
        out = varint_store(out, at - after);
        after = at + 1;
    }
    return (size_t)(out - payload);
}

size_t varint_encode(const block_coder *coder, const block *b, const uint8_t *next, uint8_t *out) {
    WITH_CONSTANT_WIDTH(b->tensor->type->width, return encode(coder, next, out, WIDTH));
}

ALWAYS_INLINE bool decode(block_coder *coder, const block *b, uint8_t *data, unsigned width) {
    reader in = reader_of(b->payload);
    const uint8_t *values = read_slice(&in, b->changed * width).data;
    for (size_t i = 0, at = 0; i < b->changed; i++, at++) {
        at += read_bounded(&in, b->length);
        if (in.failed || at >= b->length)
            return false;
        coder->positions[coder->changed++] = (uint32_t)at;
        element_store(coder->old_values, i, width, element_load(data, at, width));
        element_store(data, at, width, element_load(values, i, width));
    }
    return reader_finished(&in);
}

bool varint_decode(block_coder *coder, const block *b, uint8_t *data) {
    WITH_CONSTANT_WIDTH(b->tensor->type->width, return decode(coder, b, data, WIDTH));
}
