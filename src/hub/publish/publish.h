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
    /* A whole publisher's offer that waits for its turn. */
    bool has_offer;
    msg_upload offer;
} publishing;

/* Call publish_close() even if this fails, once the loop has stopped. */
spw_status publish_open(publishing *p, const roster *r, storage *s, const logger *log,
                        uint32_t threads, spw_error *err);
void publish_close(publishing *p);

void publish_on_leave(publishing *p, const peer *gone);
void publish_on_takeover(publishing *p);
/* Takes UPLOAD, HASHES, WITHDRAWN or GIVE_UP. */
spw_status publish_on_message(publishing *p, peer *from, const message *m, spw_error *err);
void publish_tick(publishing *p);
