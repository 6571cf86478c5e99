/* Reloads a URL and resolves its address, on a worker. All calls need the loop's lock. */
#pragma once

#include "net/endpoint.h"
#include "net/loop.h"

/* All zeros is idle. It must last until the loop has stopped. */
typedef struct {
    task task;
    bool running, finished;
    const char *given;
    /* The result. */
    url url;
    endpoint_list endpoints;
    spw_error failure;
} lookup;

/* Starts a look-up unless one is running, and returns true once when it has finished. `given` may
 * be NULL, or an @FILE whose URL replaces `known` if the file can be read. */
bool lookup_poll(lookup *l, loop *on, const url *known, const char *given);
