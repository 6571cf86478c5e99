/* One copy of the weights in RAM, which moves from version to version in place. A step either
 * commits or leaves no trace. One thread at a time may use a replica. */
#pragma once

#include "codec/applier.h"
#include "codec/encoder.h"
#include "codec/header.h"
#include "codec/history.h"

typedef struct {
    codec codec;
    const char *scratch_folder;
    bool holds_weights;
    model weights;
    spw_digest digest;
    /* Set after opening for a shard's replica, which only encodes and holds just the ranges last
     * put. Its header names no base, it knows no digest, and an aborted step empties it. */
    bool partial;
    coverage held;
    /* Set after opening if steps will be added to a patch. Most of the patch is then prepared while
     * each step is applied. */
    bool drafts_patches;
    /* Set after opening if other processes will map the weights. */
    bool shared;
    history history; /* for its open snapshots */

    /* The step under way. Until it ends, `weights` are partly the next version's. */
    bool stepping;
    bool without_undo; /* it keeps no journal, so aborting it drops the weights */
    model next;
    journal undo;
    applier *applier;
    encoder *encoder;
    progress progress;     /* of the encoder; its owner may set it for a step */
    bool without_integers; /* the same */
    spw_delta_stats stats; /* once the step is checked */
} replica;

/* The undo journal of a dense step spills into `scratch_folder`; see file_create_scratch(). */
spw_status replica_open(replica *r, unsigned threads, const char *scratch_folder, spw_error *err);
void replica_close(replica *r);

/* Drops the weights. */
void replica_clear(replica *r);

/* Takes a copy of a checkpoint, in place of any weights held. */
spw_status replica_load(replica *r, const model *checkpoint, spw_error *err);

/* Takes over `*m` even on failure, and allocates its tensors in place of any weights held. Write
 * them, then call replica_end_filling(), or replica_clear() to give up. */
spw_status replica_begin_filling(replica *r, manifest *m, spw_error *err);
spw_status replica_end_filling(replica *r, spw_error *err);

/* Adopts the layout and side files of `*m`, whose tensors must match. Always consumes `*m`. */
spw_status replica_adopt_layout(replica *r, manifest *m, spw_error *err);

/* Starts a step from a delta's header record. Feed `r->applier`, then check the step.
 * SPW_MISMATCH means that the delta needs another base. */
spw_status replica_begin_applying(replica *r, slice header, spw_error *err);
spw_status replica_check_applied(replica *r, const spw_digest *expected, spw_error *err);

/* The same two calls, reading the records from `in`. replica_apply_records() does both. */
spw_status replica_begin_records(replica *r, delta_reader *in, spw_error *err);
spw_status replica_finish_records(replica *r, delta_reader *in, spw_error *err);
spw_status replica_apply_records(replica *r, delta_reader *in, spw_error *err);

/* Applies a delta file, checks it and commits it. It needs no disk, as it keeps no undo journal: a
 * failure may drop the weights. */
spw_status replica_apply_file(replica *r, const char *path, spw_error *err);

/* Starts a step towards `next`, which it copies, and sends the header. Put the tensors of
 * `r->next.manifest` to `r->encoder`, then finish the encoder into `r->stats`. */
spw_status replica_begin_encoding(replica *r, const manifest *next, spw_encoding encoding,
                                  record_sink sink, spw_error *err);

/* Ends a step that has been checked or finished. */
void replica_commit(replica *r);

/* Ends the step, if there is one, and restores the weights. If that fails, they are dropped. */
void replica_abort(replica *r);
