/* Brings clients up to date, by the rules in src/delivery/. It tells each client where to fetch
 * from, and answers each NEED with the next parcel. All calls need the loop's lock. */
#pragma once

#include "delivery/sources.h"
#include "delivery/yielding.h"
#include "hub/publish/upload.h"

#define TIMED_UPLOADS 64

/* What a client has asked for, and how far the answer has got. */
typedef struct {
    bool waiting; /* its NEED has no answer yet */
    msg_need need;
    parcel *opening; /* the answer, until its file is open */
    parcel *parcel;  /* the answer, once it has been offered */
    file_key key;    /* of an upload, only the numbers are known until it is committed */
    bool is_upload;
    announcer announcer;
    bool ended; /* it has been told that the parcel is committed */
} delivery;

typedef struct {
    recipient source;
    bool source_told;
    uint64_t told_relay;
    uint32_t told_streams, told_relay_streams;
    int64_t told_at;
    bool passes_outdated; /* of a relay whose followers have changed */
    delivery delivery;
    msg_report report;
    int64_t sync_ms; /* from the start of its staged version's upload until it was staged, or -1 */
} served_client;

typedef struct {
    /* The owner sets these. */
    loop *loop;
    const logger *log;
    const roster *roster;
    storage *storage;
    const incoming_upload *upload;
    uint32_t max_streams;

    served_client clients[MAX_PEERS];
    int64_t assign_at;
    int64_t quiet_until; /* about a lack of descriptors */
    yielding yielding;
    struct {
        int64_t number, began_at;
    } uploads[TIMED_UPLOADS];
} serving;

static inline const served_client *serve_client(const serving *s, const peer *p) {
    return &s->clients[p->slot];
}

void serve_on_join(serving *s, const peer *p);
void serve_on_leave(serving *s, const peer *p);
/* Takes NEED, REPORT or RELAY_FAILED. */
void serve_on_message(serving *s, const peer *p, const message *m);
void serve_tick(serving *s);
/* Call it once the loop has stopped. */
void serve_close(serving *s);
