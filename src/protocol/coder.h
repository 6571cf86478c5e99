/* Moves a message's fields to or from the wire.
 *
 * Each call either writes the value that it is given, or reads one in its place, and returns the
 * value. One list of calls is therefore both the encoder and the decoder of a message, and the two
 * cannot disagree. Limits are checked while reading, and a failure is remembered in `in`. */
#pragma once

#include "base/bytes.h"

typedef struct {
    buffer *out; /* NULL while decoding */
    reader in;
    buffer *lists;     /* takes the items of a decoded list; a message has at most one */
    uint64_t position; /* for lists whose items are relative to the one before */
} coder;

void code_bytes(coder *c, void *bytes, size_t size);
bool code_flag(coder *c, bool value);
uint64_t code_u64(coder *c, uint64_t value);
uint64_t code_varint(coder *c, uint64_t value, uint64_t most);
uint32_t code_count(coder *c, uint32_t value, uint32_t most);
slice code_blob(coder *c, slice value, size_t most);
void code_text(coder *c, char *text, size_t capacity);

/* Whether the optional fields at the end of a body are present. */
bool code_optional(const coder *c, bool present);

#define MAX_LIST_ITEM_BYTES 32

const void *code_list(coder *c, const void *items, size_t *count, size_t most, size_t item_size,
                      void (*code_item)(coder *c, void *item));

#define CODE_LIST(c, items, count, most, code_item)                                                \
    ((items) = code_list(c, items, &(count), most, sizeof *(items), code_item))
