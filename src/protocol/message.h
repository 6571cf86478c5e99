/* The protocol's messages, as docs/internals/protocol.md specifies them. Nothing in this folder
 * does I/O.
 *
 * To add a message, give it a type, a struct in `message`, and a row in the table of message.c. */
#pragma once

#include "protocol/features.h"
#include "protocol/fetching.h"
#include "protocol/limits.h"
#include "protocol/origin.h"
#include "protocol/url.h"

#define PROTOCOL_VERSION 1
#define AUTO_REGION "auto"

/* These numbers go on the wire. Type 0 is a heartbeat, which never reaches a handler. */
typedef enum {
    MSG_HELLO = 1,
    MSG_WELCOME = 2,
    MSG_DENY = 3,
    MSG_STATUS = 4,
    MSG_REPLACED = 5,
    MSG_FRAGMENT = 6,
    MSG_NOTICE = 7,

    MSG_NEED = 10,
    MSG_CURRENT = 11,
    MSG_OFFER = 12,
    MSG_HASHES = 13,
    MSG_COMMITTED = 14,
    MSG_WITHDRAWN = 15,
    MSG_REPORT = 16,
    MSG_SOURCE = 17,
    MSG_RELAY_FAILED = 18,
    MSG_UPLOAD = 19,
    MSG_READY = 20,
    MSG_GIVE_UP = 21,
    MSG_NEWEST = 22,
    MSG_PASSES = 23,
    MSG_OUTDATED = 24,
    MSG_SNAPSHOT = 25,
    MSG_WANT_LINKS = 26,
    MSG_LINK = 27,
    MSG_BUCKET_FAILED = 28,

    MSG_WANT = 30,
    MSG_PIECE = 31,
    MSG_MISSING = 32,

    MSG_SUBMIT = 40,
    MSG_KEEP = 41,
    MSG_OUTCOME = 42,
    MSG_FLEET = 43,
    MSG_AWAIT = 44,
    MSG_REFUSE = 45,
    MSG_SCORING = 46,
    MSG_CURVE = 47,
    MSG_FORGET = 48,
    MSG_JOIN = 50,
    MSG_GRANT = 51,
    MSG_REVOKE = 52,
    MSG_PROGRESS = 53,
    MSG_RESULT = 54,
    MSG_FAIL = 55,
    MSG_VERDICT = 56,
    MSG_DRAIN = 57,
    MSG_LEAVE = 58,
    MSG_RECALL = 59,
    MSG_HAND_BACK = 60,
    MSG_TYPE_COUNT
} message_type;

/* The roles of a connection's other end, as bit flags. They decide what it may send. */
typedef enum {
    FROM_STRANGER = 1 << 0, /* has not said HELLO yet */
    FROM_HUB = 1 << 1,
    FROM_STREAM = 1 << 2, /* either end of one */
    FROM_FOLLOWER = 1 << 3,
    FROM_PUBLISHER = 1 << 4, /* one that is not sharded */
    FROM_PART = 1 << 5,
    FROM_TRAINER = 1 << 6 /* a whole publisher, or part 0 */
} sender_kind;

typedef enum {
    FOR_PUBLISHER = 1,
    FOR_FOLLOWER = 2,
    FOR_STREAM = 3,
    FOR_STATUS = 4
} purpose;

/* The weights that a client holds. Weights loaded from a seed have a digest but no version. */
typedef struct {
    bool any;
    int64_t version;
    spw_digest digest;
} holding;

#define HOLDING_NOTHING ((holding){.version = SPW_NO_VERSION})

static inline spw_version version_none(void) {
    return (spw_version){.size = sizeof(spw_version), .number = SPW_NO_VERSION};
}

/* The first message of every connection. */
typedef struct {
    purpose purpose;
    token token;
    uint64_t client; /* random; a stream names the client that it belongs to */
    bool returning;  /* the client has been welcomed before */
    uint32_t streams;
    char name[MAX_NAME + 1], region[MAX_NAME + 1];
    bool offers_relay;
    url relay;
    /* For a part of a sharded publisher, whose session is `client - part`. Otherwise zeros. */
    uint32_t part, parts;
    capabilities capabilities;
    base_origin origin; /* from a publisher: the model that its version 0 would be */
    /* The follower offers `relay` to all who have its public address. It gives no region and no
     * relay in the fields that a hub of the first release reads. */
    bool auto_region;
} msg_hello;

/* Asks for the next parcel on the way to the newest version, or to `target`. */
typedef struct {
    holding held;
    int64_t target;
    bool last_failed; /* the last parcel arrived whole and did not apply */
    /* In bytes a second, of parcels and of weights. Each is zero until it has been measured. */
    uint64_t bandwidth, decode_rate;
    base_access base;
    slice lacking; /* a bit for each tensor of version 0 that its copy of the base lacks */
} msg_need;

typedef struct {
    uint64_t parcel;
    parcel_kind kind;
    int64_t newest;
    /* The rest needs FEATURE_JOINS. Sizes are estimates, or zero if there is none. */
    parcel_source via;
    uint64_t bytes, later_bytes; /* of this parcel, and of those from there to the newest version */
    uint64_t dense_bytes;        /* of the weights that it leads to */
    /* With PARCEL_BASE: where the base is, and how long the hub's anchor would take instead. */
    base_origin origin;
    uint64_t anchor_bytes, hub_bandwidth;
} msg_offer;

typedef struct {
    uint64_t parcel;
    uint64_t size; /* of the parcel, in its last HASHES; zero before that */
    const sha256 *items;
    size_t count;
} msg_hashes;

typedef struct {
    uint64_t parcel;
    spw_version version;
    bool has_strong_hash; /* for a snapshot */
    sha256 strong_hash;
} msg_committed;

/* Tells a relay to write a snapshot when it has these weights. It replaces any earlier one. */
typedef struct {
    uint64_t parcel; /* zero only drops the earlier one */
    holding weights;
} msg_snapshot;

typedef struct {
    uint64_t parcel;
    spw_error why;
} msg_withdrawn;

/* Asks for the links of LINK_WINDOW parts, each once the bucket has it. */
typedef struct {
    uint64_t parcel, first;
    bool again; /* also for those that were sent before */
} msg_want_links;

typedef struct {
    uint64_t parcel, part;
    slice url; /* empty if the rest of the parcel is to come from the hub */
} msg_link;

typedef struct {
    uint64_t parcel, part;
    bucket_fault fault;
    char why[MAX_FAILURE_TEXT + 1];
} msg_bucket_failed;

/* What a follower has fetched from others than the hub, and how far its join has got. */
typedef struct {
    int64_t kept_from; /* as a relay, it has every delta after this version */
    uint64_t relay_bytes, base_bytes;
    uint64_t join_bytes, join_total, join_rate; /* all zero unless it is joining */
    uint64_t bucket_bytes;
} fetch_report;

typedef struct {
    holding active;
    int64_t staged;
    uint32_t capacity;
    /* The first release sends none of the rest. */
    char failure[MAX_FAILURE_TEXT + 1]; /* why its last activation failed, or empty */
    uint32_t relay_room;                /* how many streams it can serve as a relay, or zero */
    bool has_fetches;
    fetch_report fetches;
} msg_report;

typedef struct {
    uint32_t hub_streams;
    uint64_t relay; /* the hub's number for it, or zero if there is none */
    url relay_url;
    uint32_t relay_streams;     /* the most to open to the relay, or zero for as many as it likes */
    uint32_t relay_patience_ms; /* how much longer than usual the relay may stall */
} msg_source;

/* The tokens with which a relay's followers dial it, one for each. */
typedef struct {
    const token *items;
    size_t count;
} msg_passes;

typedef struct {
    uint64_t parcel;
    holding parent;
    uint64_t step;
    bool of_part;   /* the fields below are sent only then, or with `has_integers` */
    uint64_t round; /* parts count their attempts at a version from 1 */
    spw_encoding encoding;
    bool allow_removal;
    bool has_integers; /* its blocks may be in that encoding */
} msg_upload;

typedef struct {
    uint64_t parcel;
    bool for_part; /* only then are the fields below sent */
    uint64_t known_hashes;
    bool knows_all;
} msg_ready;

typedef struct {
    uint64_t round; /* the last round that the part abandoned, or zero */
    spw_error why;
} msg_give_up;

typedef struct {
    uint64_t round;
    spw_version version;
} msg_newest;

typedef struct {
    uint64_t begin, end;
} piece_range;

typedef struct {
    uint64_t serial, parcel;
    const piece_range *ranges; /* in rising order */
    size_t count;
} msg_want;

typedef struct {
    uint64_t parcel, index;
    slice data;
} msg_piece;

typedef struct {
    bool answered; /* the trainer has the outcome already, and sends no payload */
    slice payload;
} submitted_job;

typedef struct {
    uint32_t max_attempts, lease_ms, deadline_ms; /* zero asks for the default */
    bool in_flight;
    uint64_t batch, min_version;
    uint32_t first_index;
    const submitted_job *jobs;
    size_t count;
    char task[MAX_NAME + 1]; /* empty if any actor will do */
    slice conversations;     /* empty, or for single jobs a little-endian u64 for each */
} msg_submit;

typedef struct {
    const uint64_t *batches;
    size_t count;
} msg_keep;

typedef struct {
    uint64_t batch;
    const uint32_t *indices;
    size_t count;
} msg_forget;

/* What a job produced, and every set of weights that it ran on. */
typedef struct {
    const holding *used;
    size_t used_count;
    slice payload;
} job_output;

typedef struct {
    uint64_t batch, index;
    bool dropped;
    char text[sizeof((spw_error *)0)->message]; /* why it was dropped, or else the actor's name */
    job_output output;
    uint64_t lease; /* under which the result was made; zero from the first release */
} msg_outcome;

typedef struct {
    uint64_t batch, index, lease;
    char why[MAX_FAILURE_TEXT + 1];
} msg_refuse;

#define CURVE_KINDS (SPW_CURVE_EVALUATION + 1)
#define MAX_CURVE_POINTS 256

typedef struct {
    uint64_t step;
    double value; /* finite */
} curve_point;

/* A whole curve, which replaces the last one of its kind. */
typedef struct {
    spw_curve kind;
    curve_point latest;
    const curve_point *points;
    size_t count;
} msg_curve;

typedef struct {
    bool draining;
    const uint64_t *leases;
    size_t count;
    char task[MAX_NAME + 1];
} msg_join;

typedef struct {
    uint64_t lease, batch, index, min_version;
    bool in_flight;
    slice payload;
} msg_grant;

typedef struct {
    uint64_t lease;
    uint32_t tokens;
} msg_progress;

typedef struct {
    uint64_t lease;
    uint32_t tokens;
    job_output output;
} msg_result;

typedef struct {
    uint64_t lease;
    uint32_t tokens;
    char why[MAX_FAILURE_TEXT + 1];
} msg_fail;

typedef struct {
    uint64_t lease;
    char refusal[64]; /* empty if the result was taken */
} msg_verdict;

/* The member that is named after the type holds the body. Some types have none. */
typedef struct {
    message_type type;
    union {
        msg_hello hello;
        capabilities welcome;
        spw_error deny;
        slice status;   /* JSON */
        slice fragment; /* the next bytes of the frames that are sent in order */
        char notice[sizeof((spw_error *)0)->message]; /* a line for the client's log */
        msg_need need;
        int64_t current; /* the newest version */
        msg_offer offer;
        msg_hashes hashes;
        msg_committed committed;
        msg_withdrawn withdrawn;
        msg_snapshot snapshot;
        msg_want_links want_links;
        msg_link link;
        msg_bucket_failed bucket_failed;
        msg_report report;
        msg_source source;
        msg_passes passes;
        uint64_t relay_failed; /* the relay's number */
        msg_upload upload;
        msg_ready ready;
        msg_give_up give_up;
        msg_newest newest;
        msg_want want;
        msg_piece piece;
        uint64_t missing; /* the parcel */
        msg_submit submit;
        msg_keep keep;
        msg_forget forget;
        msg_outcome outcome;
        uint64_t fleet; /* how many actors can take jobs */
        uint64_t await; /* the batch */
        msg_refuse refuse;
        bool scoring; /* the trainer has a batch, and waits for its rewards */
        msg_curve curve;
        msg_join join;
        msg_grant grant;
        uint64_t revoke; /* the lease */
        uint64_t recall; /* the lease, in RECALL and in HAND_BACK */
        msg_progress progress;
        msg_result result;
        msg_fail fail;
        msg_verdict verdict;
    };
} message;

/* Appends the message's body. */
void message_encode(const message *m, buffer *out);

/* The result points into `body` and into `lists`, which the caller frees even after a failure.
 * Bytes after the known fields are ignored, so that later releases can add some. */
spw_status message_decode(unsigned type, slice body, message *out, buffer *lists, spw_error *err);

/* Whether one of `senders` may send this type, on a connection that has agreed on `features`. */
bool message_is_allowed(unsigned type, unsigned senders, feature_set features);

/* Jobs and results can be large. They, and the messages that must not pass them, keep their order
 * among themselves, and with FEATURE_FRAGMENTS all others may pass them. */
bool message_follows_jobs(message_type type);

/* The largest body that is accepted from these senders. */
size_t message_size_limit(unsigned senders);

/* Each of these fills in the error and returns its status. */
spw_status message_unexpected(unsigned type, spw_error *err);
spw_status message_malformed(spw_error *err);
