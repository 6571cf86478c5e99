/* Makes what joiners need from the hub's copy of the weights and its base: cumulative deltas,
 * excerpts of the base, and strong hashes. The verifier's worker does that a slice at a time,
 * between uploads. Calls need the loop's lock, except where noted. */
#pragma once

#include "hub/publish/upload.h"
#include "net/strong_hash.h"

#define MAX_DERIVATIONS 8
#define KEPT_HASHES 16

typedef struct {
    uint64_t serial; /* zero once it has failed, or for an unused place */
    int64_t number;
    bool is_known;
    sha256 hash;
} version_hash;

/* The parcel grows as it is made, and fails if it cannot be finished. */
typedef struct {
    parcel *parcel;
    spw_version leads_to;
} derived_file;

typedef struct {
    /* The owner sets these. */
    storage *storage;
    const logger *log;
    const incoming_upload *upload;
    replica *replica;
    bool has_bucket;

    struct derivation *queue[MAX_DERIVATIONS]; /* the first gets the next slice */
    size_t count;
    uint64_t serial;
    derived_file cumulative, excerpt; /* the newest of each, for the next joiner */
    uint64_t cumulative_bytes;        /* of the last one that was finished */
    int64_t failed_until;
    version_hash hashes[KEPT_HASHES];
} deriver;

/* False for a while after a file could not be made. */
bool deriver_is_working(const deriver *d);

/* Each of these three gives NULL if it must be called again later. Results are valid until the next
 * call, and the first two need a base. */
const derived_file *deriver_get_cumulative(deriver *d);
const derived_file *deriver_get_excerpt(deriver *d, slice tensors);
/* Of the newest version. It is given only while no upload is under way, so no follower has heard of
 * a later version. */
const version_hash *deriver_get_hash(deriver *d);

/* NULL if that hash has failed, or has been forgotten. */
const version_hash *deriver_find_hash(const deriver *d, uint64_t serial);
/* Gives the parcel to no further joiner. */
void deriver_distrust(deriver *d, const parcel *p);

/* Call it at each turn in which the worker is idle, before an upload is applied. Returns whether
 * there is a slice to run now. */
bool deriver_prepare(deriver *d, bool upload_waits);
/* On the worker, without the lock. */
void deriver_run_slice(deriver *d);
void deriver_end_slice(deriver *d);

void deriver_tick(deriver *d);
/* Call it once the loop has stopped. */
void deriver_close(deriver *d);
