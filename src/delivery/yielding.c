#include "delivery/yielding.h"

#include "protocol/limits.h"

/* A joiner complains of a stall after a minute. */
#define LONGEST_YIELD_MS 45000
#define YIELD_AFTER_SENDING_MS 250
#define RELAY_TRICKLE_MS 1000
#define COLD_QUEUE_MS 200
#define LEAST_MEASUREMENT_MS 100

bool transfer_is_live(const file_key *key, int64_t newest, bool has_joined) {
    const bool is_step = !key_is_anchor(key) && key->from.number + 1 == key->to.number;
    return is_step && (has_joined || key->to.number >= newest);
}

void yielding_on_upload(yielding *y, int64_t number, int64_t now) {
    if (number != y->number)
        y->previous_began_at = y->began_at;
    y->number = number;
    y->began_at = now;
    /* Cold transfers keep at least a quarter of the time, however slow a live follower is. */
    y->until =
        now + (int64_t)min_u64((uint64_t)(now - y->previous_began_at) * 3 / 4, LONGEST_YIELD_MS);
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

uint64_t cold_window_update(cold_window *w, uint64_t delivered, int64_t round_trip_ms,
                            int64_t now) {
    const int64_t elapsed = now - w->since;
    if (w->since && (elapsed < LEAST_MEASUREMENT_MS || elapsed < round_trip_ms))
        return w->bytes;
    /* With a second round trip's worth, the window doubles for as long as the link has room. */
    if (w->since)
        w->bytes = max_u64(w->bytes / 2, (delivered - min_u64(delivered, w->delivered)) *
                                             (uint64_t)(2 * round_trip_ms + COLD_QUEUE_MS) /
                                             (uint64_t)elapsed);
    *w = (cold_window){max_u64(w->bytes, PIECE_BYTES / 2), delivered, now};
    return w->bytes;
}
