/* The messages of a sharded publisher. Each part sends its portion of a version as a parcel of its
 * own, and the version fails for all once it has failed for one. All calls need the loop's lock. */
#pragma once

#include "hub/publish/contest.h"

/* A part's requests that the hub has not answered yet. */
typedef struct {
    bool asks_newest, has_offer;
    uint64_t given_up; /* the round named in its GIVE_UP */
    msg_upload offer;
} part_requests;

typedef struct {
    /* The owner sets these. */
    const roster *roster;
    storage *storage;
    incoming_upload *upload;
    contest *contest;

    part_requests requests[MAX_PEERS];
} sharded_publisher;

void parts_on_leave(sharded_publisher *s, const peer *p);
spw_status parts_on_message(sharded_publisher *s, peer *p, const message *m, spw_error *err);
/* Tells the parts how the upload ended. `committed` is NULL if it failed. */
void parts_on_upload_end(sharded_publisher *s, const spw_version *committed);
/* Offers wait unless `may_answer` is set. */
void parts_tick(sharded_publisher *s, bool may_answer);
