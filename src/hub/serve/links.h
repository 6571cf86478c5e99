/* Sends followers to the bucket, and gives them links to its parts. */
#pragma once

#include "hub/serve/state.h"

/* NULL unless this client can read the bucket now. */
const bucket_contents *links_bucket_for(const serving *s, const peer *p);
/* For a parcel that is about to be offered. Returns whether it is to come from the bucket. */
bool links_choose(serving *s, const peer *p);

void links_take_want(serving *s, const peer *p, const msg_want_links *m);
void links_take_failure(serving *s, const peer *p, const msg_bucket_failed *m);
/* How many pieces of the follower's parcel its relay can have by now. A follower that had the
 * hashes of more would take the relay to have stalled. */
size_t links_pieces_at_relay(const serving *s, const peer *p);
/* Call it at each turn, before any offer. */
void links_count_fetchers(serving *s);
/* Sends the links that are due, and returns their size. */
uint64_t links_send(serving *s, const peer *p);
