/* Keeps a client's streams open to wherever the hub sends it: the hub itself, or a relay.
 * All calls need the loop's lock. */
#pragma once

#include "client/link.h"
#include "net/streams.h"

typedef struct {
    hub_link *link;
    stream_set streams;

    bool assigned; /* the hub has said where to go */
    uint32_t hub_streams;
    uint64_t relay; /* the relay's number, or zero */
    url relay_url;
    uint32_t relay_streams, relay_patience_ms;
    uint64_t alias; /* its id at relays, which could pose as it with the real one */

    bool bypassing; /* the relay lacks the parcel, so the hub serves it */
    lookup lookup;
    endpoint_list relay_endpoints;
    int64_t dial_at;

    uint64_t bandwidth;       /* of the last download, in bytes a second; zero until measured */
    int64_t streamless_since; /* a parcel has waited since then with no stream open */
    spw_error last_trouble;
    bool has_warned;
} source;

spw_status source_open(source *s, hub_link *link, spw_error *err);
void source_assign(source *s, const msg_source *assigned);
/* Starts fetching a parcel, or with NULL stops. */
void source_want(source *s, parcel *p);
/* Says whether to fetch from the hub although there is a relay. */
void source_set_bypass(source *s, bool bypassing);
/* Tells the hub that the relay has failed this side. It does nothing if there is no relay. */
void source_give_up_relay(source *s, const char *why);

static inline bool source_uses_relay(const source *s) {
    return s->relay && !s->bypassing;
}

/* `offered` is the parcel that the hub may fetch from this side, or NULL. */
void source_tick(source *s, parcel *offered);
/* Closes the streams until the hub assigns a source again. */
void source_reset(source *s);
