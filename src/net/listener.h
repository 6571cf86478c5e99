/* A listening port. Until a connection is welcomed it is a stranger, and strangers get a
 * bounded share of time, memory and connections. */
#pragma once

#include "net/conn.h"

#define MAX_STRANGERS 128
#define STRANGER_LIMIT_MS 10000

typedef struct {
    conn *conn;
    int64_t since;
    bool has_greeted;
    msg_hello hello;
    uint64_t owner_data; /* the listener's owner may use it; zero at first */
} stranger;

/* Returns true once it has welcomed or denied the stranger. Until then it is called each turn. */
typedef bool (*listener_admit)(void *owner, stranger *s);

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
    stranger strangers[MAX_STRANGERS]; /* oldest first */
    size_t stranger_count;
    size_t stranger_limit; /* see listener_limit_strangers() */
} listener;

/* `identity` is the PEM of a key and its certificate. Call listener_close() even if this fails. */
spw_status listener_open(listener *self, loop *l, const address *at, slice identity,
                         listener_admit admit, void *owner, spw_error *err);
/* Adds a connected socket as a stranger. A slot must be free. Returns NULL on failure. */
conn *listener_take(listener *self, int fd);
/* For an owner that is short of descriptors. Further connections wait in the kernel's queue. */
void listener_limit_strangers(listener *self, uint64_t most);
/* Call at each turn of the loop. */
void listener_tick(listener *self);
void listener_close(listener *self);
