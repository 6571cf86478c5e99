/* Admits clients by their token, decides which publisher has the run, and keeps the roster. */
#pragma once

#include "base/log.h"
#include "hub/access/capacity.h"
#include "hub/access/invitations.h"
#include "hub/access/names.h"
#include "hub/access/succession.h"
#include "net/listener.h"

/* Callbacks that tell the rest of the hub about clients. */
typedef struct {
    void (*on_join)(void *owner, peer *p);
    void (*on_leave)(void *owner, peer *p); /* it is off the roster already */
    spw_status (*on_message)(void *owner, peer *p, const message *m, spw_error *err);
    void (*on_status_request)(void *owner, conn *c, bool may_publish);
    void (*on_revoked)(void *owner, peer *p); /* it is about to leave, and cannot return */
} peer_events;

typedef struct {
    /* The owner sets these. */
    loop *loop;
    const logger *log;
    const char *folder;
    const peer_events *events;
    void *owner;

    listener listener;
    roster roster;
    hub_capacity capacity;
    succession succession;
    follower_names names;
    role_tokens tokens;
    invitation_list invitations;
    bool invitations_unreadable;

    /* `sparrow rotate`, `invite` and `revoke` change files, so a worker keeps reading them. */
    struct token_read {
        task task;
        uint64_t started, finished; /* counts of reads */
        int64_t due_at;
        role_tokens tokens;
        bool succeeded;
        invitation_list invitations;
        spw_error invitations_failure;
    } token_read;
} access_control;

/* Creates the run's identity where it is missing, and listens. Call access_close() even if this
 * fails. */
spw_status access_open(access_control *a, const address *at, spw_error *err);
void access_tick(access_control *a);
/* Gives the run to a contender, and locks out the publishers that came before it. */
void access_hand_over(access_control *a, uint64_t session);
/* Hangs up on each part of a publisher, which then reconnects and repeats what it has asked for. */
void access_disconnect_publisher(access_control *a, uint64_t session, const char *why);
/* Closes the peer's connection and frees the peer. Its client reconnects. */
void access_disconnect(access_control *a, peer *p, const char *why);
/* Call it once the loop has stopped. It frees the peers without calling `on_leave`. */
void access_close(access_control *a);
