/* A TLS connection that carries messages, each in a frame: a 32-bit length, a type and a body.
 *
 * All calls need the loop's lock. The loop owns the memory: after conn_close() or `on_closed`,
 * forget the pointer. Handlers run on the loop's thread, never from inside these calls. */
#pragma once

#include "net/endpoint.h"
#include "net/loop.h"
#include "net/tls.h"
#include "protocol/message.h"

/* A connection that has been idle for this long sends an empty frame of type 0. */
#define HEARTBEAT_MS 3000
/* A connection that has received nothing for this long is closed. */
#define SILENCE_LIMIT_MS 20000
#define ANSWER_LIMIT_MS 30000
/* Each wait for the other side is longer by this many measured round trips, up to a limit. */
#define ROUND_TRIPS_ALLOWED 4
#define LONGEST_ALLOWANCE_MS 60000

typedef struct {
    /* The message is well formed, and its sender may send it. It is valid until this returns. A
     * failure closes the connection. */
    spw_status (*on_message)(void *owner, conn *c, const message *m, spw_error *err);
    void (*on_closed)(void *owner, conn *c, const spw_error *why);
} conn_handler;

/* Messages may be queued at once. They leave only if the server has the right certificate. */
spw_status conn_dial(loop *l, SSL_CTX *tls, const endpoint *to, const sha256 *fingerprint,
                     const conn_handler *handler, void *owner, conn **out, spw_error *err);
/* Says HELLO on a connection that was dialled, and adds the loop's capabilities to it. */
void conn_greet(conn *c, const msg_hello *hello);

/* Takes over the socket, even on failure. The only message that it accepts is HELLO. */
spw_status conn_accept(loop *l, SSL_CTX *tls, int fd, const conn_handler *handler, void *owner,
                       conn **out, spw_error *err);
/* Answers HELLO with WELCOME, and gives the connection to a new owner. */
void conn_welcome(conn *c, unsigned senders, const conn_handler *handler, void *owner);
/* Sends DENY and closes the connection. */
void conn_deny(conn *c, spw_status status, const char *format, ...) PRINTF_LIKE(3);

/* What both ends have offered, once the connection is welcomed. */
feature_set conn_features(const conn *c);

/* Stops all calls to the owner. Queued messages get a second to be sent. `c` may be NULL. */
void conn_close(conn *c);
/* Closes after a large answer: the peer has up to ANSWER_LIMIT_MS to read it and disconnect. */
void conn_close_once_read(conn *c);

/* Queues a message. If that fails, the connection closes. */
void conn_send(conn *c, const message *m);

/* Bytes queued and not yet taken by the kernel. */
size_t conn_backlog(const conn *c);
/* Those, and the bytes that the kernel has taken and the peer has not acknowledged. */
uint64_t conn_bytes_on_the_way(const conn *c);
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
/* The shortest of the last few minutes, which is the round trip with no queue. */
uint32_t conn_least_round_trip_us(const conn *c);
/* What to add to a wait that depends on this connection. `c` may be NULL. */
int64_t conn_allowance_ms(const conn *c);

typedef struct {
    bool inward, outward;
} transfers;

/* Whether a job or a result is part of the way across, and has moved since the last call. */
transfers conn_transfers(conn *c);
uint64_t conn_bytes_read(const conn *c);
endpoint conn_endpoint(const conn *c, bool local);

/* Only the loop calls these. */
void conns_receive(loop *l);
void conns_send(loop *l);
void conns_free(loop *l);
