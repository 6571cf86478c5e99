/* One thread that serves all of a hub's or a client's connections.
 *
 * The loop's lock guards everything that hangs on it. The thread holds it except while it sleeps,
 * and notifies it after each turn. Other threads take the lock, change what they need to, and wake
 * the loop. Each turn reads what has arrived, lets the owner settle, and only then sends. */
#pragma once

#include "base/thread.h"
#include "protocol/features.h"

/* The longest sleep, and so the resolution of every timer. */
#define LOOP_TICK_MS 25

typedef struct conn conn;

typedef struct {
    monitor lock;
    int64_t now; /* as of this turn */
    bool stopping;
    bool muted; /* set with `stopping` if what is queued must not be sent */

    /* Does whatever the present state calls for. */
    void (*settle)(void *owner);
    void *owner;

    capabilities capabilities; /* what its connections say of this end */

    int poller, waker;
    bool busy; /* work is left, so the next turn does not sleep */
    conn *conns;
    pthread_t thread;
    bool started;
} loop;

/* Call loop_close() even if this fails. */
spw_status loop_open(loop *l, void (*settle)(void *owner), void *owner, spw_error *err);
spw_status loop_start(loop *l, spw_error *err);
/* Sets `stopping`, tells all who wait, and joins the thread. Call it without the lock. */
void loop_stop(loop *l);
/* Frees the connections that are left, without telling their owners. */
void loop_close(loop *l);

void loop_wake(loop *l);

/* Has the loop set `*ready` whenever the socket has one of the epoll `events`. */
spw_status loop_watch(loop *l, int fd, uint32_t events, bool *ready, spw_error *err);
