/* A SHA-256 hash of a model's tensors, layout and side files. The hub vouches for a relay's
 * snapshot with it, since a relay could forge weights that have the right digest.
 * docs/internals/protocol.md defines it. */
#pragma once

#include "codec/snapshot.h"
#include "protocol/url.h"

/* All zeros is a closed hasher. */
typedef struct {
    snapshot weights;
    bool has_begun;
    segment_cursor cursor;
    sha256 hash;
} strong_hasher;

/* It hashes the weights as they are now, and does no I/O. Close it even if this fails. */
spw_status strong_hasher_open(strong_hasher *h, replica *r, spw_error *err);
/* Hashes one slice. */
spw_status strong_hasher_continue(strong_hasher *h, bool *finished, spw_error *err);
void strong_hasher_close(strong_hasher *h);

/* All of those steps. */
spw_status strong_hash_of(replica *r, sha256 *out, spw_error *err);
