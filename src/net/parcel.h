/* A file in transit, cut into pieces on a fixed grid.
 *
 * The pieces' hashes come over the control connection, and the pieces over streams, possibly from
 * a relay and in any order. A parcel can be passed on while it is still growing. All calls need the
 * loop's lock, and leave the disk to a worker. The bytes below parcel_ready_bytes() may be read
 * without the lock. */
#pragma once

#include "base/room.h"
#include "net/conn.h"

/* Runs on the worker. */
typedef spw_status (*file_opener)(const void *context, file *out, spw_error *err);

typedef struct {
    loop *loop;
    uint64_t id;
    unsigned references;

    /* These hold once it is `opened`. */
    bool opened;
    file file;
    uint64_t leftover_bytes; /* what the file began with, which may be an earlier attempt's */
    disk_room room;

    struct piece *pieces;
    size_t capacity;
    size_t hashed;  /* the pieces whose true hash is known */
    size_t ready;   /* the first so many are verified and in the file */
    size_t seen;    /* none from here on has arrived */
    size_t checked; /* of the leftover pieces */
    bool sealed;    /* the size is known, and every hash */
    uint64_t size;

    /* What parcel_scan() was last told. */
    uint64_t scan_bytes;
    bool scan_is_final;

    bool forged; /* a piece did not match its hash; whoever acts on it clears it */
    /* Why it will never be complete. Those who wait for it give up. */
    spw_error failure;

    struct disk_work *work;
} parcel;

/* The parcel starts with one reference, and fails if its file cannot be opened. `context` must last
 * until the parcel has been opened or has failed. */
spw_status parcel_open(loop *l, uint64_t id, file_opener open, const void *context, parcel **out,
                       spw_error *err);
/* The same for an open file, which it takes over if it succeeds. This one needs no lock. */
spw_status parcel_adopt(loop *l, uint64_t id, file *f, parcel **out, spw_error *err);
/* A file_opener for a file with no name. The context is as in file_create_scratch(). */
spw_status open_scratch_file(const void *folder, file *out, spw_error *err);

parcel *parcel_retain(parcel *p);
/* Sets the caller's pointer, which may be NULL, to NULL. */
void parcel_release(parcel **p);

static inline bool parcel_complete(const parcel *p) {
    return p->sealed && p->ready == p->hashed;
}

static inline bool parcel_failed(const parcel *p) {
    return p->failure.status != SPW_OK;
}

/* The first reason is kept. */
static inline void parcel_fail(parcel *p, const spw_error *why) {
    if (!parcel_failed(p))
        p->failure = *why;
}

static inline uint64_t parcel_ready_bytes(const parcel *p) {
    return parcel_complete(p) ? p->size : p->ready * PIECE_BYTES;
}

/* What its hashes show that it will take, at least. */
static inline uint64_t parcel_known_bytes(const parcel *p) {
    return p->sealed ? p->size : p->hashed * PIECE_BYTES;
}

bool parcel_has(const parcel *p, size_t index);
size_t parcel_piece_bytes(const parcel *p, size_t index);
bool parcel_waits_for_disk(const parcel *p);
/* False until it is known how much of an earlier attempt is of use. */
bool parcel_knows_what_it_lacks(const parcel *p);

/* For the side that has the file: has its first `size` bytes hashed, and then seals the parcel if
 * that size is `final`. */
void parcel_scan(parcel *p, uint64_t size, bool final);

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
