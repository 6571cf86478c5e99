/* Who waits while a new version goes out. A transfer is live if it is the newest delta, or any step
 * for a follower that has joined. Cold ones give way, since the run is waiting for the live ones.
 */
#pragma once

#include "store/catalog.h"

/* With all zeros, no transfer waits. */
typedef struct {
    int64_t number, began_at, previous_began_at; /* the last upload, and the one before */
    int64_t until, live_sent_at;
} yielding;

/* `newest` is the newest committed version. An upload that is under way is live too. */
bool transfer_is_live(const file_key *key, int64_t newest, bool has_joined);

void yielding_on_upload(yielding *y, int64_t number, int64_t now);
/* Call whenever the hub sends some of a live transfer. */
void yielding_on_live_sent(yielding *y, int64_t now);

/* Cold transfers wait until this time, unless more of a live one is sent before it. */
int64_t yielding_ends_at(const yielding *y);

/* A relay's cold transfer gets some data each second, or its followers would drop the relay. */
bool yielding_spares_relay(int64_t last_sent_at, int64_t now);

/* Pausing a cold transfer does not recall what it has already put into the link's queue. So while
 * others follow live, it may have only as much on its way as the link delivers in a moment. All
 * zeros is a new transfer. */
typedef struct {
    uint64_t bytes;
    uint64_t delivered; /* at the start of the present measurement */
    int64_t since;      /* zero while it is paused */
} cold_window;

/* Call it at each turn in which the transfer may send. `round_trip_ms` is that of the empty link.
 */
uint64_t cold_window_update(cold_window *w, uint64_t delivered, int64_t round_trip_ms, int64_t now);
