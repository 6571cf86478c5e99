/* The publisher's state, for versions (publisher.c, upload.c) and jobs (submissions.c). */
#pragma once

#include "sync/client.h"

typedef enum {
    UPLOAD_NONE,
    UPLOAD_ENCODING, /* the caller's thread is putting tensors */
    UPLOAD_SENDING
} upload_stage;

typedef struct {
    upload_stage stage;
    parcel *parcel; /* its failure is the hub's refusal */
    uint64_t step, written;
    bool allow_removal;
    holding parent;
    bool offered, accepted; /* on the present connection */
    announcer announcer;
    spw_version committed;
} upload;

/* Kept until released, so that whatever the hub may lack can be sent again. */
typedef struct {
    struct batch *items; /* by number */
    size_t count, capacity;
    uint64_t next_number;
    bool list_told; /* the hub knows which batches are kept */
    uint64_t able_actors;
    uint64_t awaited, awaited_told; /* the batch last waited for, plus one */
} batch_list;

/* For a part of a sharded publisher. */
typedef struct {
    uint64_t round;
    msg_give_up given_up;
    bool told;         /* the hub has heard of `given_up`, on the present connection */
    bool knows_newest; /* and has answered, on any */
} part_state;

struct spw_publisher {
    client client;
    upload upload;
    part_state part;
    batch_list batches;
};

static inline bool publisher_is_part(const spw_publisher *p) {
    return p->client.options.parts > 1;
}

static inline bool upload_is_answered(const upload *u) {
    return u->committed.number != SPW_NO_VERSION || parcel_failed(u->parcel);
}

extern const client_role publisher_role;

/* All but the last need the lock. */
void submissions_on_up(spw_publisher *p);
spw_status submissions_on_message(spw_publisher *p, const message *m, spw_error *err);
void submissions_settle(spw_publisher *p);
void submissions_free(spw_publisher *p);
