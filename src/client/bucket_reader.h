/* Fetches a parcel's parts from a bucket, several at once, by the links that the hub gives. Each
 * piece is checked against the hub's hash, so the bucket is trusted no more than a relay. Calls
 * need the loop's lock. */
#pragma once

#include "client/link.h"
#include "net/parcel.h"

/* All zeros is idle. */
typedef struct {
    hub_link *link; /* the owner sets it */
    uint64_t bytes; /* over all parcels */

    parcel *parcel;           /* NULL while idle */
    bool has_left;            /* the rest of the parcel must come from the hub */
    char *links[LINK_WINDOW]; /* of the parts from `first` on, each at its index modulo the size */
    uint64_t first, asked_first;
    bool has_asked, needs_new_links;
    struct part_read *reads[MAX_STREAMS];

    unsigned failures;
    int64_t failing_since, retry_at;
    int64_t ticked_at, busy_ms; /* the time with a read under way, in this measurement */
    uint64_t measured_from, best_rate;
} bucket_reader;

/* Starts on a parcel, in place of any other. NULL stops. */
void bucket_reader_want(bucket_reader *r, parcel *p);
void bucket_reader_take_link(bucket_reader *r, const msg_link *m);
void bucket_reader_tick(bucket_reader *r);
/* Call it without the lock, once the loop has stopped. */
void bucket_reader_close(bucket_reader *r);
