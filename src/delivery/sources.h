/* Which client fetches from which relay, and on how many streams from the hub.
 *
 * Nothing in this folder has sockets, a clock or a disk. The hub and the simulator both drive it,
 * and give it the time in milliseconds. */
#pragma once

#include "base/bytes.h"

/* How many streams a client asks for, and how many the hub shares among its followers. */
#define DEFAULT_STREAMS 8
#define DEFAULT_HUB_STREAMS 256
/* A client has this long to close its surplus streams itself. If both ends chose some to close, it
 * could be left with none. */
#define SURPLUS_STREAMS_MS 3000

/* A relay keeps this many of the newest files that it was offered. */
#define RELAY_KEPT_FILES 4
#define AVOIDED_RELAYS 4
/* Sources are reassigned at least this often, so that an avoided relay is eventually retried. */
#define ASSIGN_EVERY_MS 10000

typedef struct recipient {
    /* The driver sets these. */
    uint64_t number; /* from 1, and lower is older */
    const char *region;
    bool offers_relay;
    uint32_t publisher_parts; /* zero for a follower, and 1 for a whole publisher */
    uint32_t wanted_streams;
    uint32_t relay_room; /* how many streams it can serve, or zero if it has not said */

    /* sources_assign() sets these. */
    uint64_t relay; /* the number of the recipient that serves it, or zero for the hub */
    uint32_t hub_streams;
    uint32_t relay_streams; /* zero unless descriptors_limit_streams() has set a limit */

    struct {
        uint64_t relay;
        int64_t until;
    } avoided[AVOIDED_RELAYS];
    struct recipient *next_region, *next_relay; /* used during an assignment */
} recipient;

/* A follower fetches from the oldest relay of its region that has not failed it. A relay looks only
 * to older ones, so there are no cycles, and one copy for each region crosses the WAN. */
void sources_assign(recipient *const *oldest_first, size_t count, uint32_t hub_streams,
                    int64_t now);

/* Notes that a relay has failed this recipient. Assign again afterwards. */
void sources_avoid(recipient *r, uint64_t relay, int64_t now);

/* A follower whose relay lacked a file fetches from the hub until this holds. Asking the relay
 * sooner would cost a wait for each file that it no longer keeps. */
static inline bool relay_is_worth_asking(int64_t held, int64_t newest) {
    return held + 1 >= newest;
}
