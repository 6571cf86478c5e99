/* Writes a plane of exponents as a zstd frame (RFC 8878) that has Huffman codes and no matches.
 *
 * libzstd reads it like any other, but takes several times as long to write one: it counts every
 * byte, and codes them one by one. */
#pragma once

#include "base/bytes.h"

#define PAIR_TABLE_ENTRIES 65536

/* How often each value occurs in a sample of a plane. */
typedef struct {
    uint32_t counts[256];
} byte_sample;

/* Returns the frame's size, or zero if the plane does not suit. `out` needs twice the plane's
 * length, which is at least 1,024. `pairs` is scratch space. */
size_t exponents_compress(const uint8_t *plane, size_t length, const byte_sample *sample,
                          uint64_t pairs[PAIR_TABLE_ENTRIES], uint8_t *out);
