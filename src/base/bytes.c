#include "base/bytes.h"

#include "base/text.h"

#include <stdlib.h>

void *buffer_extend(buffer *out, size_t size) {
    if (out->failed || size > SIZE_MAX / 2 - out->size) {
        out->failed = true;
        return NULL;
    }
    if (!out->data || out->size + size > out->capacity) {
        size_t capacity = max_u64(out->size + size, out->capacity + out->capacity / 2 + 64);
        uint8_t *grown = realloc(out->data, capacity);
        if (!grown) {
            out->failed = true;
            return NULL;
        }
        out->data = grown;
        out->capacity = capacity;
    }
    out->size += size;
    return out->data + out->size - size;
}

void buffer_put(buffer *out, const void *data, size_t size) {
    void *room = buffer_extend(out, size);
    if (room && size)
        memcpy(room, data, size);
}

void buffer_put_u8(buffer *out, uint8_t value) {
    buffer_put(out, &value, sizeof value);
}

void buffer_put_u32(buffer *out, uint32_t value) {
    buffer_put(out, &value, sizeof value);
}

void buffer_put_u64(buffer *out, uint64_t value) {
    buffer_put(out, &value, sizeof value);
}

void buffer_put_varint(buffer *out, uint64_t value) {
    uint8_t bytes[10];
    buffer_put(out, bytes, (size_t)(varint_store(bytes, value) - bytes));
}

void buffer_put_blob(buffer *out, const void *data, size_t size) {
    buffer_put_varint(out, size);
    buffer_put(out, data, size);
}

void buffer_put_text(buffer *out, const char *text) {
    buffer_put_blob(out, text, strlen(text));
}

spw_status buffer_status(const buffer *out, spw_error *err) {
    return out->failed ? FAIL_MEMORY(err) : SPW_OK;
}

void buffer_clear(buffer *out) {
    out->size = 0;
    out->failed = false;
}

void buffer_free(buffer *out) {
    free(out->data);
    *out = (buffer){0};
}

static void reader_fail(reader *in) {
    in->failed = true;
    in->left = 0;
}

slice read_slice(reader *in, size_t size) {
    if (size > in->left)
        reader_fail(in);
    if (in->failed || size == 0)
        return (slice){(const uint8_t *)"", 0};
    slice taken = {in->at, size};
    in->at += size;
    in->left -= size;
    return taken;
}

void read_into(reader *in, void *out, size_t size) {
    slice taken = read_slice(in, size);
    memset(out, 0, size);
    memcpy(out, taken.data, taken.size);
}

uint8_t read_u8(reader *in) {
    return read_slice(in, 1).data[0];
}

uint32_t read_u32(reader *in) {
    uint32_t value;
    read_into(in, &value, sizeof value);
    return value;
}

uint64_t read_u64(reader *in) {
    uint64_t value;
    read_into(in, &value, sizeof value);
    return value;
}

uint64_t read_varint(reader *in) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint64_t byte = read_u8(in);
        if (in->failed || (shift == 63 && byte > 1))
            break;
        value |= (byte & 0x7F) << shift;
        if (byte < 0x80)
            return value;
    }
    reader_fail(in);
    return 0;
}

uint64_t read_bounded(reader *in, uint64_t most) {
    uint64_t value = read_varint(in);
    if (value <= most)
        return value;
    reader_fail(in);
    return 0;
}

slice read_blob(reader *in) {
    return read_slice(in, read_varint(in));
}

void read_text(reader *in, char *out, size_t capacity) {
    slice text = read_blob(in);
    if (text.size >= capacity || !text_is_utf8((const char *)text.data, text.size)) {
        reader_fail(in);
        text.size = 0;
    }
    memcpy(out, text.data, text.size);
    out[text.size] = '\0';
}

bool array_reserve(void *items_pointer, size_t *capacity, size_t count, size_t item_size) {
    if (count < *capacity)
        return true;
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    size_t wanted = count + count / 2 + 4;
    items = reallocarray(items, wanted, item_size);
    if (!items)
        return false;
    memcpy(items_pointer, &items, sizeof items);
    *capacity = wanted;
    return true;
}
