/* The hub's state, and the calls between its files. The loop's lock guards all of it but the
 * replica, which is the keeper thread's. */
#pragma once

#include "delivery/sources.h"
#include "delivery/yielding.h"
#include "hub/activity.h"
#include "hub/hub.h"
#include "hub/identity.h"
#include "hub/ledger_db.h"
#include "hub/web.h"
#include "net/listener.h"
#include "net/streams.h"
#include "store/store.h"

#define MAX_PEERS 4096
#define TIMED_UPLOADS 64
/* Followers are part of the way into a version that is being uploaded, and cannot wait for ever. */
#define UPLOAD_STALL_MS 600000
#define PART_PATIENCE_MS 30000

/* A stored file, or a cover, that is open for serving. */
typedef struct {
    parcel *parcel;
    file_key key;
} shelved;

/* What a client has asked for, and how far the answer has got. */
typedef struct {
    bool waiting; /* its NEED has no answer yet */
    msg_need need;
    parcel *parcel;
    file_key key; /* of an upload that is under way, only the numbers are known */
    announcer announcer;
    bool ended; /* it has been told that the parcel is committed or withdrawn */
} delivery;

typedef struct {
    recipient assigned;
    bool told;
    uint32_t streams;
    uint64_t relay; /* the number of the peer that serves it, or zero for the hub */
} routing;

/* What a part of a sharded publisher is yet to be answered. */
typedef struct {
    bool asks_newest, has_offer;
    uint64_t given_up; /* the round that came with the question */
    msg_upload offer;
} part_requests;

typedef struct {
    hub *hub;
    uint64_t number; /* counts connections from 1, so lower is older */
    conn *control;
    msg_hello hello;
    role role;
    stream_set streams;
    delivery delivery;
    routing routing;
    part_requests part;

    holding active;
    int64_t staged, sync_ms;
    uint32_t capacity;
    bool joined;  /* the ledger knows it as an actor */
    track *track; /* NULL until the end of the turn in which it came */
} peer;

static inline void committed_send(conn *c, uint64_t id, const spw_version *v) {
    conn_send(c, &(message){MSG_COMMITTED, .committed = {id, *v}});
}

static inline void withdrawn_send(conn *c, uint64_t id, const spw_error *why) {
    conn_send(c, &(message){MSG_WITHDRAWN, .withdrawn = {id, *why}});
}

static inline parcel_kind parcel_kind_of(const file_key *key) {
    return key_is_anchor(key) ? PARCEL_ANCHOR : key_is_layout(key) ? PARCEL_LAYOUT : PARCEL_DELTA;
}

static inline bool peer_publishes(const peer *p) {
    return p->hello.purpose == FOR_PUBLISHER;
}

/* What one part of a sharded publisher sends of a version. */
typedef struct {
    parcel *parcel;
    int64_t seen_at; /* when the part was last connected */
} upload_portion;

/* One upload at a time goes from the publisher to the keeper. */
typedef struct {
    bool has_offer; /* one waits for its turn */
    msg_upload offer;
    msg_upload taken;
    parcel *parcel;
    int64_t number, progress_at;
    size_t ready_before;
    bool kept; /* the keeper is done with it: it is committed, or the parcel has failed */
    struct {
        int64_t number, began_at;
    } timed[TIMED_UPLOADS];

    /* For an upload in parts, of which the keeper makes `parcel`. */
    upload_portion *portions;
    size_t portion_count;
    uint64_t session, merged_bytes;
    bool deserted;        /* no part is connected */
    msg_give_up given_up; /* the present publisher's last, or round 0 */
} intake;

typedef struct {
    pthread_t thread;
    bool started;
    replica replica;
    uint64_t anchor_bytes; /* set aside for one that is being written */
    int64_t anchor_tried;  /* the newest version for which one was */
    /* A file that a client could not apply, to be checked. */
    bool has_suspect;
    file_key suspect;
    int64_t check_at; /* after a repair has failed */
} keeper;

typedef struct {
    uint64_t batch;
    uint32_t index;
} job_key;

typedef struct {
    uint64_t actor, lease, min_version;
} unsent_grant;

typedef struct {
    ledger *ledger;
    ledger_db *db;
    uint64_t max_stored_bytes;
    int64_t time, time_read_at; /* the ledger's clock, and the loop's when it was last read */
    unsent_grant *unsent;
    size_t unsent_count, unsent_capacity;
    int64_t told_version;
    /* Finished jobs of which the publisher is yet to hear. */
    job_key *outbox;
    size_t outbox_at, outbox_count, outbox_capacity;
    size_t told_actors;
    uint64_t awaited; /* the batch that the publisher last waited for, plus one */
} job_service;

struct hub {
    char *folder;
    logger log;
    uint32_t max_streams;
    file folder_lock;
    spw_error failure;

    loop loop;
    listener listener;
    address advertised;
    role_tokens tokens;
    int64_t tokens_read_at;

    peer *peers[MAX_PEERS]; /* oldest first */
    size_t peer_count;
    uint64_t peers_ever;
    peer *publisher; /* or its part 0, if that is connected */
    uint64_t publisher_client;
    int64_t routes_due_at;

    blobs store;
    catalog catalog;
    shelved *shelf;
    size_t shelf_count, shelf_capacity;
    yielding yielding;

    intake intake;
    keeper keeper;
    job_service jobs;
    activity activity;
    web web;
};

/* hub.c. Stops serving, and sends nothing more. */
void hub_fail(hub *h, const spw_error *why);

/* peers.c: who is connected. */
void peers_admit(void *owner, conn *c, const msg_hello *greeting);
peer *peers_find(const hub *h, uint64_t client);
void peers_settle(hub *h);
void peers_close(hub *h);

/* routing.c: who fetches from which relay, on how many streams. */
void routing_avoid(peer *p, uint64_t relay);
void routing_settle(hub *h);

/* delivery.c: versions on their way to clients. */
void delivery_take_need(peer *p, const msg_need *n);
parcel *delivery_find_parcel(void *owner, uint64_t id);
void delivery_settle(hub *h);
/* As retention_make_room(), sparing what clients are fetching and counting what is being written.
 */
spw_status delivery_make_room(hub *h, bool urgent, spw_error *err);

/* shelf.c: open files. Each call gives a parcel that stays while someone else holds it. */
spw_status shelf_get(hub *h, file_key key, parcel **out, spw_error *err);
void shelf_put(hub *h, parcel *p, const spw_version *version);
/* Fails the parcel of a file that has been replaced or removed. */
void shelf_withdraw(hub *h, file_key key);
void shelf_settle(hub *h);
void shelf_close(hub *h);

/* intake.c: the publisher's uploads. */
spw_status intake_on_message(peer *p, const message *m, spw_error *err);
void intake_on_publisher_gone(hub *h);
void intake_settle(hub *h);
/* What the upload under way is known to take in the store. */
uint64_t intake_bytes(const intake *in);
/* Makes the offer the upload under way. A `merged` one's file is begun, for the keeper to fill. */
spw_status intake_open_upload(hub *h, const msg_upload *offer, bool merged, spw_error *err);

/* parts.c: the same for a sharded publisher. */
spw_status parts_on_message(peer *p, const message *m, spw_error *err);
void parts_on_new_publisher(hub *h);
void parts_watch_upload(hub *h);
/* Tells the parts how it ended. `committed` is NULL if it failed. */
void parts_end_upload(hub *h, const spw_version *committed);
void parts_close_upload(intake *in);
void parts_settle(hub *h);

/* merge.c, on the keeper's thread and without the lock. Leaves the replica's step checked. */
spw_status merge_portions(hub *h, spw_error *err);

/* keeper.c: the thread that checks and commits uploads, and writes anchors. */
void *keeper_run(void *argument);

/* jobs.c: the ledger's driver. */
spw_status jobs_open(hub *h, spw_error *err);
spw_status jobs_on_message(peer *p, const message *m, spw_error *err);
void jobs_on_report(peer *p);
void jobs_on_gone(peer *p);
void jobs_tell_versions(hub *h);
/* Last in a turn: nothing that the turn has queued may leave before this has committed. */
void jobs_settle(hub *h);
void jobs_close(hub *h);

/* All zeros for a follower that takes no jobs. */
static inline ledger_actor_view peer_as_actor(const peer *p) {
    ledger_actor_view view = {0};
    ledger_find_actor(p->hub->jobs.ledger, p->hello.client, &view);
    return view;
}

/* NULL if it fetches from the hub. */
static inline const peer *peer_relay(const peer *p) {
    for (size_t i = 0; p->routing.relay && i < p->hub->peer_count; i++)
        if (p->hub->peers[i]->number == p->routing.relay)
            return p->hub->peers[i];
    return NULL;
}

/* diagnosis.c: what is slow, and why. These and the next give NULL if memory runs out. */
json_t *diagnose_run(const hub *h);
json_t *diagnose_follower(const peer *p);

/* status.c */
json_t *status_describe(const hub *h);
void status_send(const hub *h, conn *to);
