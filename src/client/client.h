/* What publishers and followers share: a loop, a connection to the hub, streams, and one copy of
 * the weights. It passes each message to the part that it is for. */
#pragma once

#include "client/weights.h"

/* What the command needs beyond the public options. */
typedef struct {
    const char *resume_file; /* where a download outlives the process */
    const char *kept;        /* a checkpoint to start from, if it is still sound */
    int64_t target;          /* stop at this version, or SPW_NO_VERSION to follow the newest */
    unsigned models_on_disk; /* how many whole models the caller will write beside the download */
} client_extras;

typedef struct {
    link_handler link; /* gets the messages that are not about catching up */
    /* Called at each turn. It returns the parcel that the hub may fetch, or NULL. */
    parcel *(*tick)(void *owner);
} client_role;

typedef struct {
    char task[MAX_NAME + 1];
    spw_client_options options; /* its string pointers are invalid after opening */
    char *scratch, *seed, *kept, *resume_file;
    const client_role *role;
    void *owner;
    logger log;

    loop loop;
    hub_link link;
    source source;
    relay relay;
    download download;
    client_weights weights;
} client;

/* `extras` may be NULL. Call client_close() even if this fails. */
spw_status client_open(client *c, const spw_client_options *options, const client_extras *extras,
                       purpose aim, const client_role *role, void *owner, spw_error *err);
/* Joins the threads, after which the owner may free what its role's calls use. */
void client_stop(client *c);
void client_close(client *c);

void client_lock(client *c);
/* Also wakes the loop, to act on what has changed. Returns `status`. */
spw_status client_unlock(client *c, spw_status status);

/* The rest need the lock. */

/* Returns the error that ended the client, or SPW_OK. */
spw_status client_status(const client *c, spw_error *err);

/* Waits for a change. False at the deadline, or once the client has failed. */
bool client_wait(client *c, int64_t deadline);

/* Returns the error for a wait that ended early: the client's failure, or else a timeout. */
spw_status client_timed_out(const client *c, const char *awaited, spw_error *err);
