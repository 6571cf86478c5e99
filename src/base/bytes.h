/* Writing and reading little-endian binary data.
 *
 * Buffers and readers remember a failure and ignore later calls, so check once, at the end. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are read in place");

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define ALWAYS_INLINE static inline __attribute__((always_inline))

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* Element `index` of an array of `width`-byte integers, which need not be aligned. */
ALWAYS_INLINE uint64_t element_load(const uint8_t *array, size_t index, unsigned width) {
    uint64_t value = 0;
    memcpy(&value, array + index * width, width);
    return value;
}

ALWAYS_INLINE void element_store(uint8_t *array, size_t index, unsigned width, uint64_t value) {
    memcpy(array + index * width, &value, width);
}

/* Runs `statement` with WIDTH a constant, so that each element size gets its own loop. */
#define WITH_CONSTANT_WIDTH(width, statement)                                                      \
    do {                                                                                           \
        if ((width) == 2) {                                                                        \
            const unsigned WIDTH = 2;                                                              \
            statement;                                                                             \
        } else if ((width) == 1) {                                                                 \
            const unsigned WIDTH = 1;                                                              \
            statement;                                                                             \
        } else if ((width) == 4) {                                                                 \
            const unsigned WIDTH = 4;                                                              \
            statement;                                                                             \
        } else {                                                                                   \
            const unsigned WIDTH = 8;                                                              \
            statement;                                                                             \
        }                                                                                          \
    } while (0)

/* A view of bytes, which does not own them. */
typedef struct {
    const uint8_t *data;
    size_t size;
} slice;

/* A growing buffer. A zeroed struct is empty. */
typedef struct {
    uint8_t *data;
    size_t size, capacity;
    bool failed;
} buffer;

/* Adds `size` uninitialised bytes and returns them, or NULL if memory ran out. */
void *buffer_extend(buffer *out, size_t size);
void buffer_put(buffer *out, const void *data, size_t size);
void buffer_put_u8(buffer *out, uint8_t value);
void buffer_put_u32(buffer *out, uint32_t value);
void buffer_put_u64(buffer *out, uint64_t value);
void buffer_put_varint(buffer *out, uint64_t value);
/* A varint length, then the bytes. */
void buffer_put_blob(buffer *out, const void *data, size_t size);
void buffer_put_text(buffer *out, const char *text);
spw_status buffer_status(const buffer *out, spw_error *err);
/* Empties the buffer and keeps its memory. */
void buffer_clear(buffer *out);
void buffer_free(buffer *out);

static inline slice buffer_slice(const buffer *from) {
    return (slice){from->data, from->size};
}

/* Writes unsigned LEB128, at most 10 bytes, and returns the end. */
static inline uint8_t *varint_store(uint8_t *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

/* After a failure every read gives zeros or nothing. */
typedef struct {
    const uint8_t *at;
    size_t left;
    bool failed;
} reader;

static inline reader reader_of(slice bytes) {
    return (reader){bytes.data, bytes.size, false};
}

slice read_slice(reader *in, size_t size);
void read_into(reader *in, void *out, size_t size);
uint8_t read_u8(reader *in);
uint32_t read_u32(reader *in);
uint64_t read_u64(reader *in);
uint64_t read_varint(reader *in);
/* Fails if the value is above `most`. */
uint64_t read_bounded(reader *in, uint64_t most);
slice read_blob(reader *in);
/* Reads a blob as a string. Fails unless it is UTF-8 and fits in `capacity` with its NUL. */
void read_text(reader *in, char *out, size_t capacity);

static inline bool reader_finished(const reader *in) {
    return !in->failed && in->left == 0;
}

/* Makes room for one more item in a growing array; false if memory ran out. */
bool array_reserve(void *items_pointer, size_t *capacity, size_t count, size_t item_size);
#define ARRAY_RESERVE(items, capacity, count)                                                      \
    array_reserve((void *)&(items), &(capacity), count, sizeof(__typeof__(*(items))))
