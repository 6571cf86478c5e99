/* A client's control connection to the hub, which it redials until its timeout passes. All calls
 * need the loop's lock. */
#pragma once

#include "base/log.h"
#include "client/lookup.h"
#include "net/conn.h"

/* How long a client that has no timeout waits for a hub that it has reached before. */
#define LATER_PATIENCE_MS 3600000

typedef struct {
    /* The hub has welcomed a new connection, so the owner must send its state again. */
    void (*on_up)(void *owner);
    void (*on_down)(void *owner);
    spw_status (*on_message)(void *owner, const message *m, spw_error *err);
} link_handler;

typedef struct {
    loop *loop;
    SSL_CTX *tls;
    const logger *log;
    const link_handler *handler;
    void *owner;
    char *given; /* the URL, or @FILE */
    msg_hello hello;
    uint32_t timeout_ms;

    lookup lookup;
    url url;
    endpoint_list endpoints;
    size_t attempt; /* the endpoint in use */
    conn *dialled;
    conn *up; /* the same connection once it is welcomed, otherwise NULL */
    int64_t down_since, retry_at, backoff_ms;
    spw_error last_trouble;
    spw_error failure; /* once it is set, the link never redials */
} hub_link;

/* Set the first group of fields beforehand, except `given`. A NULL `hub` means $SPARROW_HUB. This
 * call can block, so it is made without the lock. */
spw_status link_open(hub_link *l, const char *hub, spw_error *err);
/* Call at each turn of the loop. */
void link_tick(hub_link *l);
/* Stops for good. The first reason is kept. */
void link_fail(hub_link *l, const spw_error *why);
/* The same, with a message that begins with `what` and the hub's address. */
void link_fail_at_hub(hub_link *l, const spw_error *why, const char *what);
void link_close(hub_link *l);
