/* The parallel streams to one peer. Either side may want a parcel of the other.
 *
 * The receiver says once which pieces it lacks, and the sender feeds them from that one queue to
 * whichever stream has room. If nothing arrives for a while the receiver asks again, which moves
 * what a stalled stream swallowed to the others. All calls need the loop's lock. */
#pragma once

#include "net/read_ahead.h"

typedef struct {
    conn *conn;
    bool open; /* false while a dialled stream waits for WELCOME */
    uint64_t bytes_read;
    uint64_t last_sent; /* the index of the last piece sent, plus one */
    int64_t avoid_until;
} stream;

typedef struct {
    loop *loop;
    stream streams[MAX_STREAMS];
    size_t count;
    spw_error last_loss; /* why a stream last closed; whoever acts on it clears it */

    struct {
        uint64_t serial, id;
        parcel *parcel;
        int64_t wanted_at, sent_at; /* `wanted_at` is zero once there is nothing to do */
        int64_t
            lag_ms; /* the owner sets it: how much later than its peer it may hear of a parcel */
        /* The owner sets it: no piece is sent while this much is on its way. Zero is no limit. */
        uint64_t window;
        piece_range *ranges;
        size_t range_count, range_at, next_stream;
        read_ahead read_ahead;
        uint64_t bytes;
    } sending;

    struct {
        parcel *parcel;
        uint64_t serial;
        bool asked;
        bool missing;                     /* the peer says that it lacks the parcel */
        int64_t progress_at, quiet_since; /* asking again restarts only the second */
        unsigned repeats;
        uint64_t bytes;
    } receiving;
} stream_set;

void streams_open(stream_set *set, loop *l);
/* Closes the streams and releases the parcels. The set can be used again. */
void streams_reset(stream_set *set);

/* Adds an accepted stream and welcomes it. The oldest streams are closed to stay within `limit`. */
void streams_admit(stream_set *set, conn *c, size_t limit);
spw_status streams_dial(stream_set *set, SSL_CTX *tls, const endpoint *to, const url *peer,
                        uint64_t client, spw_error *err);
/* Closes all but the first `count` streams. */
void streams_trim(stream_set *set, size_t count);
size_t streams_open_count(const stream_set *set);

/* Starts fetching what the parcel lacks, in place of any other. NULL stops fetching. */
void streams_want(stream_set *set, parcel *p);

/* Call it at each turn of the loop, on the side that fetches. */
void streams_tick(stream_set *set);
/* Call it at each turn on the side that sends; skipping it pauses sending. `offered` may be NULL,
 * and is sent only if it is the parcel that the peer wants, which is `sending.id`. */
void streams_send(stream_set *set, parcel *offered);

/* Bytes that were sent and that the peer's TCP has not acknowledged. */
uint64_t streams_bytes_on_the_way(const stream_set *set);

/* How long the receiver has waited in vain for pieces that it expects. */
int64_t streams_stalled_ms(const stream_set *set);
