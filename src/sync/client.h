/* What publishers and followers share: a connection to the hub, and one copy of the weights that
 * a thread of its own brings up to date. The loop's lock guards all but what `use` gives away. */
#pragma once

#include "base/room.h"
#include "codec/patch.h"
#include "sync/relay.h"
#include "sync/source.h"

/* What the catch-up thread is doing with the replica and the patch, outside the lock. */
typedef enum {
    WEIGHTS_IDLE,
    WEIGHTS_STEPPING, /* tensors' contents are changing; their list and the patch are not */
    WEIGHTS_EXCLUSIVE
} weights_use;

/* One request to the hub, and its answer. */
typedef struct {
    bool open;    /* the request is out, on the present connection */
    bool current; /* the answer is that there is nothing to fetch */
    parcel *parcel;
    parcel_kind kind;
    int64_t head;        /* the hub's newest version at the time */
    spw_version version; /* once the hub has committed it */
    int64_t first_piece_at;
    uint64_t bytes_before, bandwidth;
    disk_room disk; /* for the parcel's file, when it was opened */
} transfer;

/* What the command needs beyond the public options. */
typedef struct {
    const char *resume_file; /* where a download outlives the process */
    const char *kept;        /* a checkpoint to start from, if it is still sound */
    int64_t target;          /* stop at this version, or SPW_NO_VERSION to follow the newest */
    unsigned models_on_disk; /* how many whole models the caller will write beside the download */
} client_extras;

typedef struct {
    link_handler link; /* gets the frames that are not about catching up */
    void (*settle)(void *owner);
    parcel_finder find;
} client_role;

typedef struct {
    spw_client_options options; /* its strings are not kept */
    char *scratch, *seed, *kept, *resume_file;
    int64_t target;
    unsigned models_on_disk;
    const client_role *role;
    void *owner;
    logger log;

    loop loop;
    hub_link link;
    source source;
    relay relay;

    pthread_t catch_up_thread;
    bool catch_up_started;
    bool following; /* false once the hub says that a publisher has its newest weights */
    transfer transfer;
    file leftover; /* of a parcel that broke off */

    replica replica;
    weights_use use;
    spw_version held; /* no number if the replica is empty or holds a seed */

    /* For followers. */
    patch patch;
    bool staged;  /* `held` is fit to be used, not a stop on the way to the newest */
    bool taken;   /* and the engine has it */
    bool reading; /* an update is open */
    bool awaited; /* and one is being waited for */
} client;

/* `extras` may be NULL. Call client_close() even if this fails. */
spw_status client_open(client *c, const spw_client_options *options, const client_extras *extras,
                       purpose aim, const client_role *role, void *owner, spw_error *err);
/* Joins the threads, after which the owner may free what its role's calls use. */
void client_stop(client *c);
void client_close(client *c);

void client_lock(client *c);
/* Also wakes the loop and the other threads, to act on what has changed. Returns `status`. */
spw_status client_unlock(client *c, spw_status status);

/* With the lock: the final failure, if there has been one. */
spw_status client_status(const client *c, spw_error *err);

/* With the lock: waits for a change. False at the deadline, or once the client has failed. */
bool client_wait(client *c, int64_t deadline);

/* With the lock: what a wait that ended unfulfilled returns. */
spw_status client_timed_out(const client *c, const char *awaited, spw_error *err);

/* The catch-up thread (catch_up.c), and the loop's half of its work (transfer.c). */
void *catch_up_run(void *argument);
spw_status transfer_on_message(client *c, const message *m, spw_error *err);
void transfer_settle(client *c);
void transfer_break(client *c);
