/* A TLS connection that carries frames: a 32-bit length, a type and a body.
 *
 * All calls need the loop's lock. The loop owns the memory: after conn_close() or `on_closed`,
 * forget the pointer. Handlers run on the loop's thread, never from inside these calls. */
#pragma once

#include "wire/address.h"
#include "wire/loop.h"
#include "wire/tls.h"

/* A connection that has had nothing to say for this long sends an empty frame of type 0. */
#define HEARTBEAT_MS 3000
/* One that has heard nothing for this long is given up. */
#define SILENCE_LIMIT_MS 20000
#define ANSWER_LIMIT_MS 30000

typedef struct {
    /* A failure closes the connection. `body` is valid until this returns. */
    spw_status (*on_frame)(void *owner, conn *c, unsigned type, reader *body, spw_error *err);
    void (*on_closed)(void *owner, conn *c, const spw_error *why);
    size_t max_body;
} conn_handler;

/* Frames may be queued at once; they leave only if the server's certificate is the right one. */
spw_status conn_dial(loop *l, SSL_CTX *tls, const endpoint *to, const sha256 *fingerprint,
                     const conn_handler *handler, void *owner, conn **out, spw_error *err);
/* Takes over the socket, even on failure. */
spw_status conn_accept(loop *l, SSL_CTX *tls, int fd, const conn_handler *handler, void *owner,
                       conn **out, spw_error *err);
void conn_hand_over(conn *c, const conn_handler *handler, void *owner);

/* Stops all calls to the owner. What is queued gets a moment to leave. `c` may be NULL. */
void conn_close(conn *c);
/* The same for a long answer: the other side has up to ANSWER_LIMIT_MS to read it and hang up. */
void conn_close_once_read(conn *c);

/* Starts a frame. Append the body to the buffer, then end it. A failure closes the connection. */
buffer *conn_begin(conn *c, unsigned type);
void conn_end(conn *c);

/* Bytes queued and not yet taken by the kernel. */
size_t conn_backlog(const conn *c);
/* Sends now, not at the end of the turn. Only on the loop's thread, which blocks SIGPIPE. */
void conn_flush(conn *c);

/* Changes how much it may move each way in one turn of the loop. */
void conn_set_turn_bytes(conn *c, size_t bytes);

/* Asks for BBR, and keeps the kernel's queue short, so that a slow stream takes less work. */
void conn_tune_for_bulk(conn *c);

typedef struct {
    char name[16];
} congestion_name;

congestion_name conn_congestion(const conn *c);
uint32_t conn_round_trip_us(const conn *c);
uint64_t conn_bytes_read(const conn *c);
endpoint conn_endpoint(const conn *c, bool local);

/* For the loop. */
void conns_receive(loop *l);
void conns_send(loop *l);
void conns_free(loop *l);
