/* A client's one copy of the weights, and the thread that brings it up to date. While that thread
 * has nothing to apply, it writes a relay's snapshot or a kept folder's anchor.
 *
 * The loop's lock guards all of this but the replica and the patch. Those are the thread's unless
 * `use` is WEIGHTS_IDLE, and a publisher's own while it is not `following`. */
#pragma once

#include "client/join_meter.h"
#include "client/kept_folder.h"
#include "client/snapshot_writer.h"
#include "codec/patch.h"

/* What the thread is doing with the replica and the patch, outside the lock. */
typedef enum {
    WEIGHTS_IDLE,
    WEIGHTS_STEPPING, /* tensors' contents are changing; their list and the patch are not */
    WEIGHTS_EXCLUSIVE
} weights_use;

/* What a follower's caller is doing with the staged version. */
typedef enum {
    READER_AWAY,
    READER_WAITING, /* for an update, so the thread lets it in between two steps */
    READER_READING  /* an update is open, so the thread waits for it to end */
} reader_state;

typedef struct {
    /* The owner sets these, and opens the replica. */
    hub_link *link;
    download *download;
    const char *seed, *kept; /* checkpoints to start from; each may be NULL */
    int64_t target;          /* where to stop, or SPW_NO_VERSION to follow the newest */
    unsigned models_on_disk; /* how many whole models the caller will write beside a download */
    bool following; /* false once it is at the target, or a publisher has the newest weights */

    replica replica;
    patch patch; /* from what the engine has to `held` */
    weights_use use;
    spw_version held; /* it has no number if the replica is empty or holds a seed */
    bool staged;      /* `held` may go to the engine; it is not an intermediate version */
    bool taken;       /* the engine has `held` */
    reader_state reader;

    /* The owner sets these up too. */
    base_model base;
    join_meter meter;
    snapshot_writer snapshots;
    kept_folder kept_folder;

    pthread_t thread;
    bool started;
} client_weights;

spw_status weights_start(client_weights *w, spw_error *err);
/* Call these two in turn, without the lock, once the loop has stopped. */
void weights_join(client_weights *w);
void weights_close(client_weights *w);

/* For a follower. */
void weights_set_reader(client_weights *w, reader_state state);
void weights_set_taken(client_weights *w, bool taken);

/* For a publisher: the replica is now at this version. */
void weights_set_held(client_weights *w, const spw_version *v);
/* For a publisher whose version has failed: resumes catching up with the hub. */
void weights_follow_again(client_weights *w);
