/* Takes versions from the publisher, whole or in parts, and has them verified and stored. All calls
 * but the first two need the loop's lock. */
#pragma once

#include "hub/publish/parts.h"
#include "hub/publish/verifier.h"

typedef struct {
    const logger *log;
    const roster *roster;
    storage *storage;

    incoming_upload upload;
    verifier verifier;
    sharded_publisher parts;
    contest contest;
    /* The offers of whole publishers that wait for their turn, by the peer's slot. */
    struct waiting_offer {
        bool waits;
        msg_upload offer;
    } offers[MAX_PEERS];
} publishing;

/* Call publish_close() even if this fails, once the loop has stopped. */
spw_status publish_open(publishing *p, const roster *r, storage *s, const logger *log,
                        uint32_t threads, spw_error *err);
void publish_close(publishing *p);

void publish_on_leave(publishing *p, const peer *gone);
/* Ends the upload under way if its publisher is not connected, though its parts might return. */
void publish_drop_abandoned(publishing *p);
/* Takes UPLOAD, HASHES, WITHDRAWN or GIVE_UP. */
spw_status publish_on_message(publishing *p, peer *from, const message *m, spw_error *err);
/* With `awaits_bucket`, no publisher hears that a version is committed, or begins the next. */
void publish_tick(publishing *p, bool awaits_bucket);
