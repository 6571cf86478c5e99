/* The hub's copy of the weights. A worker uses it to check each upload before committing it, to
 * write anchors, to replace damaged files, and for the deriver. The loop starts one such task at a
 * time, and updates the catalog when it is done. */
#pragma once

#include "hub/publish/deriver.h"

typedef struct {
    loop *loop;
    const logger *log;
    storage *storage;
    replica replica; /* the worker's while it is busy */
    deriver deriver;

    int64_t last_anchor_attempt; /* the last version considered for an anchor */
    int64_t check_at;            /* when to retry a failed check or repair */
    bool damage_counted;         /* of the suspect, which is checked again until it is mended */
    bool busy;
    bool upload_ended; /* it is committed, or its parcel has failed */

    /* The request that the worker has, and its result. */
    task task;
    incoming_upload *upload;
    catalog_entry entry; /* of the upload, or of the version that gets an anchor */
    bool urgent;         /* the anchor may displace files that slow clients are fetching */
    bool repairs;        /* the anchor replaces the damaged file `checked` */
    file_key checked;
    uint64_t anchor_bytes;
    spw_error failure;
} verifier;

/* Rebuilds the newest version, before the loop starts. Call verifier_close() even if this fails. */
spw_status verifier_open(verifier *v, storage *s, const incoming_upload *u, const logger *log,
                         uint32_t threads, spw_error *err);
void verifier_close(verifier *v);

/* Starts the next work, if there is any and the worker is free. */
void verifier_tick(verifier *v, incoming_upload *u);
/* Returns true once for each upload, when the worker has finished with it. */
bool verifier_take_ended_upload(verifier *v);
