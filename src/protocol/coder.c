#include "protocol/coder.h"

#include <assert.h>

void code_bytes(coder *c, void *bytes, size_t size) {
    if (c->out)
        buffer_put(c->out, bytes, size);
    else
        read_into(&c->in, bytes, size);
}

bool code_flag(coder *c, bool value) {
    uint8_t byte = value;
    code_bytes(c, &byte, sizeof byte);
    return byte;
}

uint64_t code_u64(coder *c, uint64_t value) {
    code_bytes(c, &value, sizeof value);
    return value;
}

uint64_t code_varint(coder *c, uint64_t value, uint64_t most) {
    if (!c->out)
        return read_bounded(&c->in, most);
    buffer_put_varint(c->out, value);
    return value;
}

uint32_t code_count(coder *c, uint32_t value, uint32_t most) {
    return (uint32_t)code_varint(c, value, most);
}

slice code_blob(coder *c, slice value, size_t most) {
    if (!c->out)
        return read_slice(&c->in, read_bounded(&c->in, most));
    buffer_put_blob(c->out, value.data, value.size);
    return value;
}

void code_text(coder *c, char *text, size_t capacity) {
    if (c->out)
        buffer_put_text(c->out, text);
    else
        read_text(&c->in, text, capacity);
}

bool code_optional(const coder *c, bool present) {
    return c->out ? present : c->in.left > 0;
}

const void *code_list(coder *c, const void *items, size_t *count, size_t most, size_t item_size,
                      void (*code_item)(coder *c, void *item)) {
    /* Every item takes a byte or more, so a short body cannot cause a large allocation. */
    *count = code_varint(c, *count, min_u64(most, c->in.left));
    for (size_t i = 0; i < *count; i++) {
        _Alignas(uint64_t) uint8_t item[MAX_LIST_ITEM_BYTES] = {0};
        assert(item_size <= sizeof item);
        if (c->out)
            memcpy(item, (const uint8_t *)items + i * item_size, item_size);
        code_item(c, item);
        if (!c->out)
            buffer_put(c->lists, item, item_size);
    }
    return c->out ? items : c->lists->data;
}
