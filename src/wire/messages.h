/* The protocol's frames, and the fields that several share. docs/protocol.md specifies them. */
#pragma once

#include "wire/conn.h"
#include "wire/url.h"

#define PROTOCOL_VERSION 1
#define MAX_NAME 64
#define MAX_STREAMS 64
#define MAX_PARTS 1024
#define MAX_PAYLOAD_BYTES (16 * MIB)
#define MAX_RESULT_VERSIONS 256
#define MAX_OPEN_BATCHES 256
#define MAX_OPEN_JOBS 262144
#define MAX_OPEN_JOB_BYTES GIB
#define RENEW_EVERY_MS 500
#define SHORTEST_LEASE_MS (4 * RENEW_EVERY_MS)
#define MAX_HELD_LEASES 8192
#define MAX_CONTROL_BODY (MAX_PAYLOAD_BYTES + 64 * KIB)

/* These numbers are in the protocol. */
typedef enum {
    MSG_HELLO = 1,
    MSG_WELCOME = 2,
    MSG_DENY = 3,
    MSG_STATUS = 4,
    MSG_REPLACED = 5,

    MSG_NEED = 10,
    MSG_CURRENT = 11,
    MSG_OFFER = 12,
    MSG_HASHES = 13,
    MSG_COMMITTED = 14,
    MSG_WITHDRAWN = 15,
    MSG_REPORT = 16,
    MSG_ROUTE = 17,
    MSG_RELAY_FAILED = 18,
    MSG_UPLOAD = 19,
    MSG_READY = 20,
    MSG_GIVE_UP = 21,
    MSG_NEWEST = 22,

    MSG_WANT = 30,
    MSG_PIECE = 31,
    MSG_MISSING = 32,

    MSG_SUBMIT = 40, /* this and all after it are about jobs */
    MSG_KEEP = 41,
    MSG_OUTCOME = 42,
    MSG_FLEET = 43,
    MSG_AWAIT = 44,
    MSG_JOIN = 50,
    MSG_GRANT = 51,
    MSG_REVOKE = 52,
    MSG_PROGRESS = 53,
    MSG_RESULT = 54,
    MSG_FAIL = 55,
    MSG_VERDICT = 56,
    MSG_DRAIN = 57,
    MSG_LEAVE = 58
} message_type;

typedef enum {
    FOR_PUBLISHER = 1,
    FOR_FOLLOWER = 2,
    FOR_STREAM = 3,
    FOR_STATUS = 4
} purpose;

/* The first frame of every connection. */
typedef struct {
    purpose purpose;
    token token;
    uint64_t client; /* random; a stream names the client that it belongs to */
    bool returning;  /* it has been welcomed before */
    uint32_t streams;
    char name[MAX_NAME + 1], region[MAX_NAME + 1];
    bool offers_relay;
    url relay;
    /* Of a sharded publisher, whose session is `client - part`. Otherwise both are zero. */
    uint32_t part, parts;
} hello;

void hello_send(conn *c, const hello *h);
spw_status hello_read(reader *in, hello *out, spw_error *err);

/* Weights as a client holds them. Those of a seed have a digest and no version. */
typedef struct {
    bool any;
    int64_t version;
    spw_digest digest;
} holding;

#define HOLDING_NOTHING ((holding){.version = SPW_NO_VERSION})

void holding_put(buffer *out, const holding *held);
holding holding_read(reader *in);

/* Asks for the next parcel on the way to the newest version, or to `target`. */
typedef struct {
    holding held;
    int64_t target;
    bool last_failed; /* the last parcel arrived whole and did not apply */
    /* In bytes a second, of parcels and of weights; zero if not measured yet. */
    uint64_t bandwidth, decode_rate;
} need;

void need_send(conn *c, const need *n);
need need_read(reader *in);

typedef enum {
    PARCEL_DELTA = 0,
    PARCEL_ANCHOR = 1,
    PARCEL_COVER = 2 /* a version's layout and side files, for weights that the client has */
} parcel_kind;

/* Version numbers travel plus one, so that "none" is zero. */
void version_number_put(buffer *out, int64_t number);
int64_t version_number_read(reader *in);

void version_put(buffer *out, const spw_version *v);
spw_version version_read(reader *in);

static inline spw_version version_none(void) {
    return (spw_version){.size = sizeof(spw_version), .number = SPW_NO_VERSION};
}

void url_put(buffer *out, const url *u);
url url_read(reader *in);

void reason_put(buffer *out, const spw_error *why);
spw_error reason_read(reader *in);

/* The parts of a publisher count their attempts at a version as rounds, from 1. */
typedef struct {
    uint64_t round;
    spw_error why;
} lost_round;

/* Sends COMMITTED or WITHDRAWN: how a parcel ended. */
void committed_send(conn *c, uint64_t parcel, const spw_version *v);
void withdrawn_send(conn *c, uint64_t parcel, const spw_error *why);

/* Sends a frame of one 64-bit id, or of nothing. */
void id_send(conn *c, message_type type, uint64_t id);
void empty_send(conn *c, message_type type);

/* Sends DENY and closes the connection. */
void conn_deny(conn *c, spw_status status, const char *format, ...) PRINTF_LIKE(3);

/* Call once a frame is read. Bytes left over are allowed: later releases may add fields. */
spw_status message_check(const reader *in, spw_error *err);
spw_status message_unexpected(unsigned type, spw_error *err);
