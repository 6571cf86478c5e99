/* A listening port. Until a connection has said HELLO it is a stranger, and strangers get a
 * bounded share of time, memory and connections. */
#pragma once

#include "wire/messages.h"

#define MAX_STRANGERS 128
#define STRANGER_LIMIT_MS 10000

/* Must either hand the connection over or deny it. */
typedef void (*gate_admit)(void *owner, conn *c, const hello *h);

/* All zeros is a closed gate. */
typedef struct {
    loop *loop;
    int fd;
    bool ready;
    address bound;
    SSL_CTX *tls;
    sha256 fingerprint;
    gate_admit admit;
    void *owner;
    struct {
        conn *conn;
        int64_t since;
    } strangers[MAX_STRANGERS]; /* oldest first */
    size_t stranger_count;
} gate;

/* `identity` is the PEM of a key and its certificate. Call gate_close() even if this fails. */
spw_status gate_open(gate *g, loop *l, const address *at, slice identity, gate_admit admit,
                     void *owner, spw_error *err);
/* Call at each turn of the loop. */
void gate_settle(gate *g);
void gate_close(gate *g);
