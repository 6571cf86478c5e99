/* What the peers' encodings share. They get Sparrow's header, trailer and digest, so that only the
 * coding of changes differs. Unlike Sparrow, they trust their input and cannot undo a step. */
#pragma once

#include "contender.h"

#define CHUNK_ELEMENTS (CHUNK_BYTES / sizeof(uint16_t))
#define PEER_ZSTD_LEVEL 1

/* Writes the header and the trailer, given the sum of the chunks' hashes. */
void peer_seal(workspace *work, const pair *versions, hash128 chunk_sum);

/* Reads the header, checks the base, and returns a reader of the table. */
reader peer_begin_applying(const workspace *work, const replica *follower);
void peer_check_applied(const workspace *work, const replica *follower, hash128 chunk_sum);

/* Room for `size` bytes at the end of `out`. The caller adds what it uses to `out->size`. */
void *room_in(buffer *out, size_t size);

/* Appends one zstd frame to the delta's body, and returns its size. */
size_t peer_compress(workspace *work, slice plain);
/* The result lies in `work->plain`, with room behind it for a load to overhang. */
const uint8_t *peer_decompress(workspace *work, slice frame);

static inline range_hasher tensor_hasher(const replica *r, size_t index) {
    const tensor_info *tensor = &manifest_of(r)->tensors[index];
    return hasher_start(tensor, 0, r->weights.places[index].memory, tensor->bytes);
}
