/* Writes the snapshot that the hub has asked a relay for. The catch-up thread calls it between
 * steps, with the loop's lock. */
#pragma once

#include "client/relay.h"
#include "codec/gradual.h"

typedef struct {
    /* The owner sets these. */
    const relay *relay;
    replica *replica;

    parcel *parcel; /* the last that the relay was asked for */
    gradual_writer *writer;
    file file; /* the parcel's, with the size written so far */
} snapshot_writer;

/* Whether snapshot_writer_work() must be called before the replica leaves `held`. */
bool snapshot_writer_must_begin(const snapshot_writer *s, const spw_version *held);
/* Does a slice of work, for which it releases the lock. False if there is none to do. */
bool snapshot_writer_work(snapshot_writer *s, const spw_version *held);
/* Call it without the lock, once the loop has stopped. */
void snapshot_writer_close(snapshot_writer *s);
