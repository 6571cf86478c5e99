/* A listening port. Until a connection has said HELLO it is a stranger, and strangers get a
 * bounded share of time, memory and connections. */
#pragma once

#include "net/conn.h"

#define MAX_STRANGERS 128
#define STRANGER_LIMIT_MS 10000

/* Must either welcome the connection or deny it. */
typedef void (*listener_admit)(void *owner, conn *c, const msg_hello *h);

/* All zeros is a closed listener. */
typedef struct {
    loop *loop;
    int fd;
    bool ready;
    address bound;
    SSL_CTX *tls;
    sha256 fingerprint;
    listener_admit admit;
    void *owner;
    struct {
        conn *conn;
        int64_t since;
    } strangers[MAX_STRANGERS]; /* oldest first */
    size_t stranger_count;
} listener;

/* `identity` is the PEM of a key and its certificate. Call listener_close() even if this fails. */
spw_status listener_open(listener *self, loop *l, const address *at, slice identity,
                         listener_admit admit, void *owner, spw_error *err);
/* Takes over a socket as a stranger, for whom there must be a place. NULL if that fails. */
conn *listener_take(listener *self, int fd);
/* Call at each turn of the loop. */
void listener_settle(listener *self);
void listener_close(listener *self);
