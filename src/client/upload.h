/* The version that a publisher is sending, and the hub's answer. The calls need the loop's lock.
 * Only the publisher's caller changes `stage` and `parcel`, so it may read them without. */
#pragma once

#include "net/parcel.h"

typedef enum {
    UPLOAD_NONE,
    UPLOAD_ENCODING, /* the caller's thread is putting tensors */
    UPLOAD_SENDING
} upload_stage;

/* All zeros is a whole publisher with nothing to send. */
typedef struct {
    upload_stage stage;
    parcel *parcel; /* its failure is the hub's refusal */
    msg_upload offer;
    uint64_t written;
    bool offered, accepted; /* on the present connection */
    announcer announcer;
    spw_version committed;
    bool outdated; /* another publisher has made a version, or has begun to */

    /* For a part of a sharded publisher. */
    bool of_part;
    uint64_t round;
    msg_give_up given_up;
    bool told_given_up; /* on the present connection */
    bool knows_newest;  /* the hub has answered the last GIVE_UP */
} outgoing_upload;

static inline bool upload_is_answered(const outgoing_upload *u) {
    return u->committed.number != SPW_NO_VERSION || parcel_failed(u->parcel);
}

/* For a part. From here on a failure uses up the round, so that all parts count rounds alike. */
void upload_begin_round(outgoing_upload *u);
/* Takes over the parcel, whose file has its preamble, and fills in the offer's id and round. */
void upload_begin(outgoing_upload *u, parcel *p, msg_upload offer);
/* The file has grown by this much. With `last`, it is whole. */
void upload_grow(outgoing_upload *u, uint64_t bytes, bool last);
/* Ends the upload. `why` is NULL if it was committed, and `hub` is NULL while disconnected. */
void upload_finish(outgoing_upload *u, const spw_error *why, conn *hub);

/* For a part: asks the hub for its newest version again. */
void upload_ask_newest(outgoing_upload *u);

void upload_on_down(outgoing_upload *u);
/* Takes READY, COMMITTED or WITHDRAWN. */
spw_status upload_on_message(outgoing_upload *u, const message *m, spw_error *err);
/* Returns whether this is the answer that the part was waiting for. */
bool upload_on_newest(outgoing_upload *u, const msg_newest *newest);
void upload_tick(outgoing_upload *u, conn *hub);
