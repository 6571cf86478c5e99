/* A file in transit, cut into pieces on a fixed grid.
 *
 * The pieces' hashes come over the control connection, and the pieces over streams, possibly from
 * a relay and in any order. A parcel can be passed on while it is still growing. All calls need the
 * loop's lock; the bytes below parcel_ready_bytes() may be read without it. */
#pragma once

#include "base/file.h"
#include "net/conn.h"

typedef struct {
    uint64_t id;
    file file;
    unsigned references;

    struct piece *pieces;
    size_t capacity;
    size_t hashed; /* the pieces whose true hash is known */
    size_t ready;  /* the first so many are here and verified */
    size_t seen;   /* none from here on has arrived */
    bool sealed;   /* the size is known, and every hash */
    uint64_t size;

    /* The file began with this many bytes of an earlier attempt, which may be of use. */
    uint64_t leftover_bytes;
    bool forged; /* a piece did not match its hash; whoever acts on it clears it */
    /* Why it will never be complete. Those who wait for it give up. */
    spw_error failure;
} parcel;

/* Takes over the file, even on failure. The parcel starts with one reference. */
spw_status parcel_open(uint64_t id, file *f, parcel **out, spw_error *err);
parcel *parcel_retain(parcel *p);
/* Sets the caller's pointer, which may be NULL, to NULL. */
void parcel_release(parcel **p);

static inline bool parcel_complete(const parcel *p) {
    return p->sealed && p->ready == p->hashed;
}

static inline bool parcel_failed(const parcel *p) {
    return p->failure.status != SPW_OK;
}

static inline uint64_t parcel_ready_bytes(const parcel *p) {
    return parcel_complete(p) ? p->size : p->ready * PIECE_BYTES;
}

bool parcel_has(const parcel *p, size_t index);
size_t parcel_piece_bytes(const parcel *p, size_t index);

/* For the side that has the file: hashes some more of its first `size` bytes, and seals the parcel
 * once through if that is `final`. Returns whether it has caught up. */
bool parcel_scan(parcel *p, uint64_t size, bool final);

/* Tells one peer of the pieces that are ready. All zeros has told nothing. */
typedef struct {
    size_t told;
    int64_t told_at;
    bool finished;
} announcer;

/* Sends HASHES, in batches, as far as the connection has room. Call it at each turn. */
void parcel_announce(const parcel *p, announcer *state, conn *to);

/* For the receiving side. An error is the sender's fault. Trouble on this side fails the parcel. */
spw_status parcel_take_hashes(parcel *p, const msg_hashes *hashes, spw_error *err);
void parcel_take_piece(parcel *p, size_t index, slice data);
