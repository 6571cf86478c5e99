#include "delivery/yielding.h"

#define LONGEST_YIELD_MS 10000
#define YIELD_AFTER_SENDING_MS 250
#define RELAY_TRICKLE_MS 1000

bool transfer_is_live(const file_key *key, int64_t newest) {
    return !key_is_anchor(key) && !key_is_layout(key) && key->to.number >= newest;
}

void yielding_on_upload(yielding *y, int64_t number, int64_t now) {
    if (number != y->number)
        y->previous_began_at = y->began_at;
    y->number = number;
    y->began_at = now;
    /* Cold transfers keep at least half of the time, however slow a live follower is. */
    y->until = now + (int64_t)min_u64((uint64_t)(now - y->previous_began_at) / 2, LONGEST_YIELD_MS);
}

void yielding_on_live_sent(yielding *y, int64_t now) {
    y->live_sent_at = now;
}

int64_t yielding_ends_at(const yielding *y) {
    return y->live_sent_at < y->until - YIELD_AFTER_SENDING_MS
               ? y->live_sent_at + YIELD_AFTER_SENDING_MS
               : y->until;
}

bool yielding_spares_relay(int64_t last_sent_at, int64_t now) {
    return now - last_sent_at >= RELAY_TRICKLE_MS;
}
