/* The hub's copy of the weights. With it a worker checks each upload before committing it, writes
 * anchors, and makes up for damaged files. The loop asks for one of these at a time, and changes
 * the catalog when it is done. */
#pragma once

#include "hub/publish/upload.h"

typedef struct {
    loop *loop;
    const logger *log;
    storage *storage;
    replica replica; /* the worker's */

    int64_t anchor_tried; /* the newest version for which one was */
    int64_t check_at;     /* after a repair has failed */
    bool busy;
    bool upload_ended; /* it is committed, or its parcel has failed */

    /* The request that the worker has, and its result. */
    task task;
    incoming_upload *upload;
    catalog_entry entry; /* of the upload, or of the version that gets an anchor */
    bool urgent;         /* the anchor takes the room of files that slow readers are fetching */
    bool repairs;        /* the anchor makes up for `checked` */
    file_key checked;
    uint64_t anchor_bytes;
    spw_error failure;
} verifier;

/* Rebuilds the newest version, before the loop starts. Call verifier_close() even if this fails. */
spw_status verifier_open(verifier *v, storage *s, const logger *log, uint32_t threads,
                         spw_error *err);
void verifier_close(verifier *v);

/* Starts the next work, if there is any and the worker is free. */
void verifier_tick(verifier *v, incoming_upload *u);
/* True once for each upload, when the worker is done with it. */
bool verifier_take_ended_upload(verifier *v);
