/* One thread that serves all of a hub's or a client's connections, and its workers.
 *
 * The loop's lock guards everything that belongs to the loop. Its thread holds the lock except
 * while it sleeps, and wakes all who wait on it after each turn. A turn reads what has arrived,
 * completes the tasks that have finished, calls the owner's `tick`, and then sends.
 *
 * Nothing that can block may run under the lock. Such work goes to a worker. */
#pragma once

#include "net/worker.h"
#include "protocol/features.h"

/* The longest sleep, and so the resolution of every timer. */
#define LOOP_TICK_MS 25
/* Streams are not read while more than this waits for the disk, so that TCP slows their senders. */
#define MAX_UNWRITTEN_BYTES (4 * MIB)

typedef struct conn conn;

/* Each kind of work has its own worker, so that a slow kind does not hold up the others. */
typedef enum {
    WORKER_FILES,   /* opens, reads, writes and deletes the files of parcels */
    WORKER_LOOKUPS, /* looks up names, and reads and writes URLs and tokens */
    CLIENT_WORKERS,
    WORKER_WEIGHTS = CLIENT_WORKERS, /* owns the hub's copy of the weights */
    WORKER_LEDGER,                   /* owns the ledger's database */
    WORKER_CHECKS,                   /* reads the stored versions in the background */
    HUB_WORKERS
} worker_kind;

typedef struct {
    monitor lock;
    int64_t now; /* as of this turn */
    bool stopping;
    spw_error failure; /* see loop_fail() */

    /* Called once a turn, to act on the owner's current state. */
    void (*tick)(void *owner);
    void *owner;

    capabilities capabilities; /* what its connections announce to their peers */
    uint64_t unwritten_bytes;  /* of pieces that wait for the disk */
    uint64_t read_ahead_bytes; /* of pieces that wait to be sent */

    int poller, waker;
    bool busy; /* work is left, so the next turn does not sleep */
    conn *conns;
    worker workers[HUB_WORKERS];
    pthread_t thread;
    bool started;
} loop;

/* Call loop_close() even if this fails. */
spw_status loop_open(loop *l, void (*tick)(void *owner), void *owner, spw_error *err);
/* Starts the loop's thread, and CLIENT_WORKERS or HUB_WORKERS workers. */
spw_status loop_start(loop *l, size_t workers, spw_error *err);
/* Sets `stopping`, joins the threads, and completes every task. Call it without the lock. */
void loop_stop(loop *l);
/* Frees the connections that are left, without telling their owners. */
void loop_close(loop *l);

void loop_lock(loop *l);
/* Also wakes the loop, to act on what has changed. */
void loop_unlock(loop *l);
void loop_unlock_unchanged(loop *l);
void loop_wake(loop *l);

/* For assertions: the caller holds the lock, or the loop's thread is not running. */
bool loop_is_held(const loop *l);

/* The rest need the lock. */

/* Ends the loop, and sends nothing more. The first reason is kept. */
void loop_fail(loop *l, const spw_error *why);
void loop_submit(loop *l, worker_kind kind, task *t);
/* Makes the loop set `*ready` whenever the socket has one of the epoll `events`. */
spw_status loop_watch(loop *l, int fd, uint32_t events, bool *ready, spw_error *err);
