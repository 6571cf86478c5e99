/* A queue of the next pieces for one receiver. A worker reads them while earlier ones are being
 * sent. All calls need the loop's lock. */
#pragma once

#include "net/parcel.h"

/* All zeros is an empty one. */
typedef struct {
    struct piece_run *runs[2]; /* the first is being sent */
} read_ahead;

static inline bool read_ahead_is_empty(const read_ahead *r) {
    return !r->runs[0];
}

/* The most pieces that may be added now. */
size_t read_ahead_room(const read_ahead *r, const loop *l);
/* The pieces must be ready. If they cannot be read, the parcel fails. */
void read_ahead_add(read_ahead *r, parcel *p, uint64_t first, size_t count);

/* Whether the next piece is still being read. */
bool read_ahead_is_loading(const read_ahead *r);
/* False until the next piece has been read. Its data is valid until it is dropped. */
bool read_ahead_peek(const read_ahead *r, msg_piece *out);
void read_ahead_drop_piece(read_ahead *r);
void read_ahead_clear(read_ahead *r);
