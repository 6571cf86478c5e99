/* What each relay has, and the snapshots that relays write for the joiners of their regions. */
#pragma once

#include "hub/serve/state.h"

/* The follower's relay, if both have FEATURE_JOINS. */
const peer *relays_find(const serving *s, const peer *follower);
relay_view relays_view(const serving *s, const peer *relay);

/* Gives a fresh snapshot, for which it may have to ask the relay. NULL means "ask again later". */
const relay_snapshot *relays_get_snapshot(serving *s, const peer *relay);
/* Vouches for the follower's snapshot once its hash is known, and takes a stale one from a follower
 * that has stopped. */
void relays_tend_follower(serving *s, const peer *follower);
/* Does nothing unless the follower is fetching a snapshot. */
void relays_withdraw_snapshot(serving *s, const peer *follower, const char *why);
/* Tells the relay to drop a snapshot that nobody uses, if it is stale or `has_failed`. */
void relays_tend_relay(serving *s, const peer *relay, bool has_failed);
