/* Keeps a run in its bucket, for followers to read and for another hub to resume from. All zeros is
 * a hub with no bucket. Calls need the loop's lock, except where noted. */
#pragma once

#include "hub/mirror/claim.h"
#include "hub/mirror/sweeper.h"
#include "hub/publish/deriver.h"

/* What followers are doing with the uplink. */
typedef struct {
    size_t fetchers;  /* followers that can read the bucket, and have no relay */
    bool has_readers; /* some wait for a file that is on its way to the bucket */
    bool sends_live;  /* the hub is sending the newest version itself */
    int64_t yields_until;
    uint64_t step_bytes; /* that it has sent itself, in all */
} uplink_demand;

typedef struct {
    bool is_open;
    mirror_state state;
    const incoming_upload *upload;
    deriver *deriver;
    https_client client; /* for the start */
    bucket_claim claim;
    upload_list uploads;
    recorder recorder;
    sweeper sweeper;

    int64_t missed; /* the newest version that came while the bucket was not up */
    bucket_state told_state;
    bool told_of_numbers;
    int64_t plan_at;
    int64_t last_live;              /* when the last arriving version that was sent up began */
    int64_t awaited, awaited_since; /* the newest version, while it is on its way */
    int64_t direct_since;
    uint64_t direct_before;
} mirror;

typedef struct {
    const char *url, *run;
    uint32_t threads;
    int64_t grace_ms; /* zero for the default */
    cancel_flag cancel;
    const logger *log;
} mirror_options;

/* These two block, and are for before the loop starts. The first may fill the run's folder, and the
 * second needs the rest of the hub to be open. Call mirror_close() even if they fail. */
spw_status mirror_prepare(mirror *m, const mirror_options *options, spw_error *err);
spw_status mirror_open(mirror *m, storage *s, const incoming_upload *u, deriver *d, spw_error *err);
/* Call it once the loop has stopped. */
void mirror_close(mirror *m);

void mirror_tick(mirror *m, const uplink_demand *demand);

/* Whether the publisher must wait: for the bucket to store its last version, or to reserve the next
 * one's number. */
bool mirror_holds_publisher(const mirror *m);

static inline bucket_state mirror_health(const mirror *m) {
    return health_state(&m->state.health, m->state.loop->now);
}

/* Whether it lacks a version that has been acknowledged. */
bool mirror_is_behind(const mirror *m);

/* The id of this parcel's file if the bucket has all of it, or else zero. */
uint64_t mirror_find_stored(const mirror *m, const parcel *p, upload_name name);
/* The id under which the parcel is going up, from now on if it was not. Zero if it cannot. */
uint64_t mirror_send(mirror *m, parcel *p, upload_name name);
/* How many of the file's first parts can be read, which is MAX_FILE_PARTS once all can. False if
 * the rest should not be waited for. */
bool mirror_progress(const mirror *m, uint64_t id, uint64_t *parts);
/* Replaces `out` with a link and its NUL. */
void mirror_write_link(const mirror *m, uint64_t id, uint64_t part, buffer *out);
/* Acts on what a follower says of a part. */
void mirror_doubt(mirror *m, parcel *p, upload_name name, uint64_t id, uint64_t part,
                  bucket_fault fault);
