/* Serves the parcels that a follower receives to others in its region, as they arrive.
 * All calls need the loop's lock. */
#pragma once

#include "delivery/sources.h"
#include "net/listener.h"
#include "net/streams.h"

#define MAX_RELAYED 256

/* All zeros is a follower that does not relay. */
typedef struct {
    listener listener;
    token token;
    parcel *recent[RELAY_KEPT_FILES]; /* newest first */
    struct relayed *peers[MAX_RELAYED];
    size_t peer_count;
} relay;

/* Sets `out` to the URL for its followers. Call relay_close() even if this fails. */
spw_status relay_open(relay *r, loop *l, const char *listen, const char *advertise, url *out,
                      spw_error *err);
/* Adds a parcel to those that it serves, in place of the oldest. */
void relay_keep(relay *r, parcel *p);
void relay_tick(relay *r);
void relay_close(relay *r);
