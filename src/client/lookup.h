/* Finds where to dial, on a worker. All calls need the loop's lock. */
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

/* Returns true once, when the result is there. Until then, it starts a look-up unless one is
 * running. `given` may be NULL, or an @FILE whose URL takes the place of `known` if it can be read.
 */
bool lookup_poll(lookup *l, loop *on, const url *known, const char *given);
