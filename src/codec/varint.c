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

/* Gaps of one byte and of two are both common, so a branch between them would be mispredicted. */
ALWAYS_INLINE size_t read_gap(reader *in, size_t most) {
    if (__builtin_expect(in->left < 2 || (in->at[0] & in->at[1] & 0x80), 0))
        return read_bounded(in, most);
    const size_t first = in->at[0], second = in->at[1], continues = first >> 7;
    in->at += 1 + continues;
    in->left -= 1 + continues;
    return (first & 0x7F) | (second << 7 & -continues);
}

bool varint_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher) {
    reader in = reader_of(b->payload);
    const uint8_t *values = read_slice(&in, b->changed * b->tensor->type->width).data;
    size_t after = 0;
    for (size_t i = 0, count = b->changed, length = b->length; i < count; i++) {
        after += read_gap(&in, length) + 1;
        coder->positions[i] = (uint32_t)after - 1;
    }
    if (!reader_finished(&in) || after > b->length)
        return false;
    block_write_in_order(coder, b, data, NULL, values, hasher);
    return true;
}
