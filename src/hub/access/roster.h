/* The clients that are connected to the hub. All calls need the loop's lock. */
#pragma once

#include "delivery/descriptors.h"
#include "hub/access/identity.h"
#include "net/streams.h"

#define MAX_PEERS 4096

typedef struct {
    uint64_t number; /* counts connections from 1, so lower is older */
    /* An index below MAX_PEERS that is unique among connected peers. Each part of the hub keeps its
     * own state for a peer in an array, at this index. */
    size_t slot;
    conn *control;
    msg_hello hello; /* with the id and the name that the hub knows it by */
    role role;
    char invitation[MAX_NAME + 1]; /* empty if it came with its role's token */
    stream_set streams;
    size_t stream_limit;
    void *owner; /* of its control connection */
} peer;

/* All zeros is an empty roster. */
typedef struct {
    peer *peers[MAX_PEERS]; /* oldest first */
    size_t count, publisher_count;
    descriptor_plan descriptors;
    peer *in_slot[MAX_PEERS];
    uint64_t connections;
    session_list sessions;
    uint64_t session;      /* the first of those, which has the run, or zero */
    peer *publisher;       /* that publisher or its part 0, if it is connected */
    bool takeover_unsaved; /* `session` is not on disk yet */
} roster;

static inline bool peer_publishes(const peer *p) {
    return p->hello.purpose == FOR_PUBLISHER;
}

static inline bool peer_is_part(const peer *p) {
    return p->hello.parts > 1;
}

static inline uint64_t peer_session(const peer *p) {
    return p->hello.client - p->hello.part;
}

static inline bool peer_has(const peer *p, feature_set feature) {
    return conn_features(p->control) & feature;
}

static inline void peer_send(const peer *p, const message *m) {
    conn_send(p->control, m);
}

/* What is shown of a client's id. The id itself is secret, as it admits streams. */
typedef struct {
    char text[13];
} public_id;

public_id public_id_of(uint64_t client);

/* The token with which a follower dials this relay. It tells the relay nothing about the follower's
 * own token or id. A relay of the first release has one token for all. */
token peer_pass(const peer *follower, const peer *relay);

/* A new stream that exceeds the limit replaces the peer's oldest. */
void peer_limit_streams(peer *p, size_t limit);

/* NULL if the roster is full. */
peer *roster_add(roster *r, loop *l, conn *control, const msg_hello *hello, role given,
                 void *owner);
/* Takes the peer off the roster. Free it once the hub's parts have forgotten it. */
void roster_remove(roster *r, const peer *p);
void peer_free(peer *p);

/* Its place in `sessions`, or -1 for a publisher that has been replaced. */
int roster_rank(const roster *r, uint64_t session);
/* Whether it is a publisher, or a part of one, that has yet to take the run over. */
bool roster_is_contender(const roster *r, const peer *p);
/* Whether any part of that publisher is connected. */
bool roster_has_session(const roster *r, uint64_t session);

/* The publisher that has the run, or while that is away, the latest contender, or NULL. */
const peer *roster_find_trainer(const roster *r);

/* Each gives NULL if there is none. */
peer *roster_find(const roster *r, uint64_t client);
peer *roster_find_number(const roster *r, uint64_t number);
