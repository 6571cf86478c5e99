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

/* A relay keeps an anchor until it has been offered this many newer files, and always keeps this
 * many deltas. It keeps more deltas while relay_keeps() holds. */
#define RELAY_KEPT_FILES 4
#define RELAY_MOST_DELTAS 64
/* Others are sent for its anchor during this many files, so that they find it when they ask. */
#define RELAY_SHARES_ANCHOR_FOR (RELAY_KEPT_FILES - 1)
#define AVOIDED_RELAYS 4
/* Sources are reassigned at least this often, so that an avoided relay is eventually retried. */
#define ASSIGN_EVERY_MS 10000

static inline bool relay_keeps(size_t deltas, uint64_t bytes, uint64_t model_bytes) {
    return deltas <= RELAY_KEPT_FILES || (deltas <= RELAY_MOST_DELTAS && bytes <= model_bytes / 4);
}

typedef struct recipient {
    /* The driver sets these. */
    uint64_t number; /* from 1, and lower is older */
    const char *region;
    bool offers_relay;
    uint32_t publisher_parts; /* zero for a follower, and 1 for a whole publisher */
    uint32_t wanted_streams;
    uint32_t relay_room;  /* how many streams it can serve, or zero if it has not said */
    bool is_ready;        /* it has joined, and is following steps */
    uint64_t joined_from; /* the relay that gave it its first weights, or zero */

    /* sources_assign() sets these. */
    uint64_t relay; /* the number of the recipient that serves it, or zero for the hub */
    uint32_t hub_streams;
    uint32_t relay_streams; /* zero unless descriptors_limit_streams() has set a limit */

    struct {
        uint64_t relay;
        int64_t until;
    } avoided[AVOIDED_RELAYS];
    /* These are used during an assignment. */
    struct recipient *next_region, *next_relay;
    bool leads;
} recipient;

/* A follower fetches from the first relay of its region that has not failed it. Relays that are
 * ready come first, and otherwise the oldest. A relay looks only to those before it, so there are
 * no cycles, and one copy for each region crosses the WAN. */
void sources_assign(recipient *const *oldest_first, size_t count, uint32_t hub_streams,
                    int64_t now);

/* Notes that a relay has failed this recipient. Assign again afterwards. */
void sources_avoid(recipient *r, uint64_t relay, int64_t now);
/* Whether that is among the last relays to have failed it, however long ago. */
bool sources_has_failed(const recipient *r, uint64_t relay);

/* Without FEATURE_JOINS, a follower whose relay lacked a file fetches from the hub until this
 * holds. Asking the relay sooner would cost a wait for each file that it no longer keeps. */
static inline bool relay_is_worth_asking(int64_t held, int64_t newest) {
    return held + 1 >= newest;
}
