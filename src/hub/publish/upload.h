/* The version that is on its way from the publisher to the disk. The hub takes one at a time. All
 * calls need the loop's lock. */
#pragma once

#include "hub/access/roster.h"
#include "hub/storage/storage.h"

/* Followers apply a version while it is uploaded, so a stalled upload must eventually fail. */
#define UPLOAD_STALL_MS 600000
#define PART_PATIENCE_MS 30000

/* What one part of a sharded publisher sends of a version. */
typedef struct {
    parcel *parcel;
    int64_t seen_at; /* when the part was last connected */
} upload_portion;

/* All zeros is no upload. The verifier's worker reads the first group of fields without the lock,
 * so they do not change between opening and closing. */
typedef struct {
    parcel *parcel; /* the delta; for an upload in parts, the worker makes it of the portions */
    msg_upload offer;
    int64_t number, began_at;
    uint64_t session;
    base_origin origin; /* of version 0 */
    upload_portion *portions;
    size_t portion_count;

    uint64_t merged_bytes;
    int64_t progress_at;
    size_t ready_before;
    bool all_parts_away; /* no part is connected */
    bool is_committed;   /* for all but the publisher, whose answer waits for the bucket */
} incoming_upload;

/* NULL once the version is committed. */
static inline parcel *upload_under_way(const incoming_upload *u) {
    return u->is_committed ? NULL : u->parcel;
}

/* `from` is the publisher, or any of its parts. After a failure there is nothing to close. */
spw_status upload_open(incoming_upload *u, storage *s, const msg_upload *offer, const peer *from,
                       spw_error *err);
void upload_close(incoming_upload *u);

/* Whether some of it has yet to come, and it has not failed. */
bool upload_is_arriving(const incoming_upload *u);
/* Does nothing if the whole upload has arrived, since the verifier may already be committing it. */
void upload_cancel(incoming_upload *u, const spw_error *why);
/* Cancels it if a piece was forged, a part has gone, or nothing comes. Call it at each turn. */
void upload_watch(incoming_upload *u, const roster *r, int64_t now);
/* Records that the merged delta has grown by this many bytes. */
void upload_note_merged(incoming_upload *u, uint64_t bytes);

/* Sends COMMITTED, or WITHDRAWN with `why` if there is no version. */
void upload_answer(const peer *to, uint64_t id, const spw_version *committed, const spw_error *why);
/* If the offer repeats the newest version's upload, sends COMMITTED again and returns true. */
bool upload_answer_repeat(const peer *to, const msg_upload *offer, const storage *s);
