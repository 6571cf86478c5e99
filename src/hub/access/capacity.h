/* Keeps the hub's connections within its limit of open files, and says when that turns one away. */
#pragma once

#include "base/log.h"
#include "hub/access/roster.h"
#include "net/listener.h"

typedef struct {
    /* The owner sets these. */
    const logger *log;
    roster *roster;
    listener *listener;

    int64_t quiet_until; /* clients that are turned away keep dialling, and would fill the log */
} hub_capacity;

/* Makes the roster's plan. Fails if the limit leaves no room for a follower. */
spw_status capacity_open(hub_capacity *c, spw_error *err);
/* Fails with the reason if there is no room for this client. */
spw_status capacity_check(hub_capacity *c, const msg_hello *hello, spw_error *err);
void capacity_tick(hub_capacity *c);
