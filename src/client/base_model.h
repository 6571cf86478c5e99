/* Starting from the run's base model: from the seed, or from a copy that the caller downloads.
 * Calls need the loop's lock, except where noted. */
#pragma once

#include "client/download.h"
#include "codec/replica.h"

typedef enum {
    FETCH_NEVER, /* the caller cannot, or it is no use */
    FETCH_POSSIBLE,
    FETCH_WANTED,
    FETCH_DONE
} fetch_state;

typedef struct {
    /* The owner sets these. */
    const logger *log;
    const char *seed; /* NULL once it has turned out not to be the base */
    fetch_state fetch;

    spw_base wanted;
    uint64_t bytes, total; /* of the caller's download */
    char fetched[PATH_MAX];
    double hub_seconds; /* how long the hub's anchor would take instead */
    int64_t judged_at;
    uint64_t judged_bytes;
    buffer lacking; /* a bit for each tensor to ask the hub for; only the catch-up thread uses it */
} base_model;

/* Adds to a NEED what this side can do with the base. */
void base_model_describe(const base_model *b, msg_need *need);

/* For a transfer of PARCEL_BASE. Asks the caller for a download if there is no checkpoint at hand,
 * and returns true for as long as that is worth waiting for. */
bool base_model_must_wait(base_model *b, const transfer *t, int64_t now);
/* The checkpoint to try, or NULL. */
const char *base_model_checkpoint(const base_model *b);

/* Needs no lock. Fills the replica with version 0, from the checkpoint and the hub's excerpt.
 * SPW_TIMEOUT means that the hub must be asked again, for the tensors that the checkpoint lacks. */
spw_status base_model_load(base_model *b, const char *checkpoint, delta_reader *excerpt,
                           const spw_digest *digest, replica *r, spw_error *err);
/* Logs why the checkpoint, or else the download, is of no use, and does not try it again. */
void base_model_reject(base_model *b, const char *why);
/* For when the follower has weights by other means. */
void base_model_forget(base_model *b);
