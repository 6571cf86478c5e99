/* What the hub knows of each client's fetching. The files of this folder share it, and the status
 * reads it. */
#pragma once

#include "delivery/joining.h"
#include "delivery/sources.h"
#include "delivery/yielding.h"
#include "hub/mirror/mirror.h"

#define TIMED_UPLOADS 64

/* The links that a follower gets while it reads a parcel from the bucket. */
typedef struct {
    uint64_t file; /* its id in the bucket; zero if the parcel comes from elsewhere */
    uint64_t next, end, stored;
} link_window;

/* What a client has asked for, and how far the answer has got. */
typedef struct {
    bool waiting;      /* its NEED has no answer yet */
    bool awaits_relay; /* and that is because its relay is not ready */
    msg_need need;
    parcel *opening;   /* the answer, until its file is open */
    parcel *parcel;    /* the answer, once it has been offered */
    uint64_t snapshot; /* or else the id of its relay's snapshot */
    parcel_kind kind;
    parcel_source via;
    file_key key;        /* of an upload, only the numbers are known until it is committed */
    spw_version version; /* that a derived file or a snapshot leads to */
    bool is_upload;
    bool may_be_bettered; /* it is a start that its present relay, once ready, could give */
    announcer announcer;
    link_window links;
    bool ended; /* it has been told that the parcel is committed */
} delivery;

static inline bool delivery_is_offered(const delivery *d) {
    return d->parcel || d->snapshot;
}

/* Whether it gives the client weights, and not a step from those that it has. */
static inline bool delivery_is_a_start(const delivery *d) {
    return d->kind != PARCEL_DELTA && d->kind != PARCEL_LAYOUT;
}

/* What a relay has been told to write for the joiners of its region. */
typedef struct {
    uint64_t id; /* zero if there is none */
    spw_version version;
    version_hash hash;
} relay_snapshot;

typedef struct {
    recipient source;
    bool source_told;
    uint64_t told_relay;
    uint32_t told_streams, told_relay_streams;
    int64_t told_at;
    bool passes_outdated; /* of a relay whose followers have changed */
    delivery delivery;
    uint64_t sent_before; /* the hub's bytes to it, when it was last offered a parcel */
    buffer lacking;       /* what its NEED's `lacking` points to */
    msg_report report;
    int64_t sync_ms; /* from the start of its staged version's upload until it was staged, or -1 */

    bool has_reported;
    int64_t joined_at;   /* when it first had the newest version, or zero */
    int64_t progress_at; /* when it last waited for an answer, or got further with a file */
    bool took_snapshot;  /* since it last had the newest version */
    unsigned anchors_in_a_row;
    cold_window window;

    struct {
        bool is_source; /* of its last parcel */
        unsigned failures;
        int64_t rests_until;
        char failure[MAX_FAILURE_TEXT + 1]; /* the last, until the bucket serves it again */
    } bucket;

    /* As a relay. */
    relay_snapshot snapshot;
    int64_t anchor;           /* the version of the last that it was offered */
    unsigned anchor_kept_for; /* how many more offers it can be relied on to keep that */
} served_client;

typedef struct {
    /* The owner sets these. */
    loop *loop;
    const logger *log;
    const roster *roster;
    storage *storage;
    const incoming_upload *upload;
    deriver *deriver;
    mirror *mirror;
    uint32_t max_streams;

    served_client clients[MAX_PEERS];
    int64_t assign_at;
    int64_t quiet_until; /* about a lack of descriptors */
    yielding yielding;
    struct {
        int64_t number, began_at;
    } uploads[TIMED_UPLOADS];
    uint64_t snapshot_count;
    /* Pieces, hashes and links sent to followers: of steps for those that have joined, and of all
     * else. */
    uint64_t step_bytes, join_bytes;
    uplink_demand demand; /* as of the last turn */
} serving;

static inline const served_client *serve_client(const serving *s, const peer *p) {
    return &s->clients[p->slot];
}

/* Whether its engine has no weights, and none are staged for it. */
static inline bool client_is_starting(const served_client *c) {
    return c->report.staged == SPW_NO_VERSION && !c->report.active.any;
}
