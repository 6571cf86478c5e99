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

    /* These are valid once `opened` is set. */
    bool opened;
    file file;
    uint64_t leftover_bytes; /* the file's size when it was opened */
    disk_room room;

    struct piece *pieces;
    size_t capacity;
    size_t hashed;  /* how many leading pieces have a known hash */
    size_t ready;   /* how many leading pieces are verified and written */
    size_t seen;    /* one past the highest piece that has arrived */
    size_t checked; /* how many leftover pieces have been checked */
    bool sealed;    /* the size and all hashes are known */
    uint64_t size;

    /* A relay's snapshot has no hashes, and is checked once it is decoded. Its last piece is the
     * one that is short, or empty. The owner sets these after opening; a receiver gives a limit. */
    bool unhashed;
    uint64_t size_limit;

    /* The arguments of the last parcel_scan(). */
    uint64_t scan_bytes;
    bool scan_is_final;

    bool forged; /* a piece did not match its hash; whoever acts on it clears it */
    /* Set once the parcel cannot be completed. Threads that wait for it then give up. */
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

/* A lower bound on the file's size, from the hashes so far. */
static inline uint64_t parcel_known_bytes(const parcel *p) {
    return p->sealed ? p->size : p->hashed * PIECE_BYTES;
}

/* Whether its sender should have pieces that have yet to come. */
static inline bool parcel_expects_pieces(const parcel *p) {
    return p->ready < p->hashed || (p->unhashed && !p->sealed);
}

bool parcel_has(const parcel *p, size_t index);
size_t parcel_piece_bytes(const parcel *p, size_t index);
/* Of a piece below `hashed`. */
sha256 parcel_piece_hash(const parcel *p, size_t index);
bool parcel_waits_for_disk(const parcel *p);
/* False until the pieces that an earlier attempt left in the file have been checked. */
bool parcel_knows_what_it_lacks(const parcel *p);

/* For the sender: starts hashing the first `size` bytes of the file. If that size is `final`, the
 * parcel is sealed afterwards. */
void parcel_scan(parcel *p, uint64_t size, bool final);

/* Tracks which hashes one peer has been sent. All zeros means none. */
typedef struct {
    size_t told;
    int64_t told_at;
    bool finished;
} announcer;

/* Sends HASHES, in batches, as far as the connection has room. Call it at each turn. */
void parcel_announce(const parcel *p, announcer *state, conn *to);
/* The same, for no more than the first `most` pieces. */
void parcel_announce_first(const parcel *p, size_t most, announcer *state, conn *to);

/* For the receiver. An error is the sender's fault. A local problem fails the parcel instead. */
spw_status parcel_take_hashes(parcel *p, const msg_hashes *hashes, spw_error *err);
void parcel_take_piece(parcel *p, size_t index, slice data);
