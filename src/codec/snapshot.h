/* The weights that a replica had at one moment, which can still be read after further steps. It
 * holds no copy of them: a read undoes those steps for its own range.
 *
 * It is for the thread that owns the replica, between steps. */
#pragma once

#include "codec/replica.h"

/* How many bytes of weights to work on at a time, so that a step never waits long. */
#define SNAPSHOT_SLICE_BYTES (16 * MIB)

/* All zeros is a closed snapshot. */
typedef struct {
    replica *replica;
    manifest manifest;
    spw_digest digest;
    uint64_t era;
    size_t first_step; /* of the replica's history */
} snapshot;

/* It does no I/O. */
spw_status snapshot_open(snapshot *s, replica *r, spw_error *err);
void snapshot_close(snapshot *s);

/* Points `*data` at the contents of a block of `s->manifest`, in the replica or in `scratch`. It
 * fails with SPW_CANCELLED once the replica has had other tensors. A pool's tasks may call it. */
spw_status snapshot_view(const snapshot *s, const block *b, uint8_t *scratch, const uint8_t **data,
                         spw_error *err);

/* Gives the manifest's blocks in order, from a zeroed cursor. False after the last. */
bool next_block(const manifest *m, segment_cursor *at, block *out);
