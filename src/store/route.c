#include "store/route.h"

#define GUESSED_BANDWIDTH 62500000 /* 500 Mbit/s */
#define GUESSED_DECODE_RATE 4000000000
/* How much slower zstd is than the sparse decoder, for the same weights. */
#define ANCHOR_SLOWDOWN 5
#define ROUND_TRIPS_A_FILE 2

/* Decoding overlaps the transfer, so a file takes the longer of the two. */
static double seconds_for(const route_request *r, const store_entry *entry, stored_kind kind) {
    double transfer =
        (double)entry->bytes[kind] / (double)(r->bandwidth ? r->bandwidth : GUESSED_BANDWIDTH);
    double decode = (double)entry->version.dense_bytes *
                    (kind == STORED_ANCHOR ? ANCHOR_SLOWDOWN : 1) /
                    (double)(r->decode_rate ? r->decode_rate : GUESSED_DECODE_RATE);
    return (transfer > decode ? transfer : decode) + ROUND_TRIPS_A_FILE * r->round_trip_us / 1e6;
}

/* Both ways share the deltas after the anchor. */
static bool anchor_is_quicker(const store *s, const route_request *r, int64_t from,
                              int64_t anchor) {
    if (anchor == SPW_NO_VERSION || anchor <= from + 1)
        return false;
    double seconds = 0;
    for (int64_t number = from + 1; number <= anchor; number++)
        seconds += seconds_for(r, store_find(s, number), STORED_DELTA);
    return seconds > seconds_for(r, store_find(s, anchor), STORED_ANCHOR);
}

/* A number alone proves nothing: after a restore from backup it may mean other weights. */
static bool holds_what_it_says(const store *s, const route_request *r) {
    if (!r->digest || r->number == SPW_NO_VERSION)
        return false;
    const store_entry *own = store_find(s, r->number), *child = store_find(s, r->number + 1);
    return own ? digest_equal(&own->version.digest, r->digest)
               : child && digest_equal(&child->version.parent, r->digest);
}

static int64_t newest_with_digest(const store *s, const route_request *r) {
    for (int64_t number = r->goal; r->digest && store_find(s, number); number--)
        if (digest_equal(&store_find(s, number)->version.digest, r->digest))
            return number;
    return SPW_NO_VERSION;
}

route_step store_next_step(const store *s, const route_request *r) {
    bool placed = holds_what_it_says(s, r);
    int64_t from = placed ? r->number : newest_with_digest(s, r);
    if (placed && from == r->goal)
        return (route_step){ROUTE_ARRIVED, from};
    int64_t anchor = store_anchor_for(s, r->goal);
    if (from != SPW_NO_VERSION && store_has_chain(s, from, r->goal) &&
        !anchor_is_quicker(s, r, from, anchor))
        return placed ? (route_step){ROUTE_DELTA, from + 1} : (route_step){ROUTE_COVER, from};
    return (route_step){anchor == SPW_NO_VERSION ? ROUTE_NONE : ROUTE_ANCHOR, anchor};
}
