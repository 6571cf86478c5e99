/* Where a follower's next file comes from. The aim is to spare the hub's link, so a follower that
 * is far behind turns to its relay first, then to the base model, and only then to the hub's
 * anchor. */
#pragma once

#include "bucket/contents.h"
#include "delivery/route.h"
#include "protocol/fetching.h"

/* A follower waits for its relay only while the relay has made progress within this time. */
#define RELAY_PATIENCE_MS 60000

/* Whether a download of the base model will end before the hub's anchor would. */
static inline bool base_is_quicker(uint64_t bytes_left, double rate, double hub_seconds) {
    return rate > 0 && (double)bytes_left / rate <= hub_seconds;
}

/* What is known of a follower's relay. */
typedef struct {
    bool is_ready;     /* it has joined, and is following steps */
    bool is_stuck;     /* it has made no progress for RELAY_PATIENCE_MS */
    int64_t reached;   /* the version that it is fetching, or else holds */
    int64_t kept_from; /* it has every delta after this version */
    int64_t anchor;    /* the version whose anchor it is fetching, or has just fetched; or none */
} relay_view;

typedef struct {
    route_request route; /* its goal is the newest version */
    bool is_starting;    /* it follows the run, and its engine has no weights yet */
    base_access base;
    bool took_snapshot;      /* since it last had the newest version */
    const relay_view *relay; /* NULL if it has none */
    bool started_from_relay; /* that relay gave it the weights that it holds */
    bool hub_can_derive;     /* making a cumulative delta has not failed lately */
    /* Of the last cumulative delta that the hub made, or zero. */
    uint64_t cumulative_bytes;
    const bucket_contents *bucket; /* NULL unless the follower can read one */
} join_request;

typedef enum {
    JOIN_UNREACHABLE,
    JOIN_ARRIVED,
    JOIN_WAIT, /* for the relay to get what it needs */
    JOIN_FETCH,
    JOIN_SNAPSHOT,
    JOIN_BASE,
    JOIN_CUMULATIVE
} join_action;

typedef struct {
    join_action action;
    file_key file; /* for JOIN_FETCH */
    parcel_source via;
} join_step;

join_step joining_next(const catalog *c, const join_request *request);
/* For a follower that has the newest version. `relay` may be NULL. */
parcel_source joining_source_of_upload(const catalog *c, const relay_view *relay);

/* Whether a relay's snapshot of this version is still worth giving to another joiner. */
bool joining_snapshot_is_fresh(const catalog *c, const relay_view *relay, int64_t number);
/* The same for the hub's cumulative delta to this version. */
bool joining_cumulative_is_fresh(const catalog *c, int64_t number, uint64_t bytes, bool has_bucket);
