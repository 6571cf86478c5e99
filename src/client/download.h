/* One request to the hub, and the parcel that answers it. All calls need the loop's lock. */
#pragma once

#include "client/bucket_reader.h"
#include "client/relay.h"
#include "client/source.h"

/* A NEED, and how far its answer has got. */
typedef struct {
    bool open;        /* the request is out, on the present connection */
    bool current;     /* the answer is that there is nothing to fetch */
    spw_version held; /* when the request was sent */
    parcel *parcel;
    msg_offer offer;     /* after CURRENT, only `newest` is set */
    spw_version version; /* once the hub has committed it */
    sha256 strong_hash;  /* and then, for a snapshot, what the hub vouches for */
    int64_t first_piece_at;
    uint64_t bytes_before, bandwidth;
} transfer;

typedef struct {
    /* The owner sets these. */
    hub_link *link;
    source *source;
    relay *relay;
    const char *scratch;
    const char *resume_file; /* where a download outlives the process; may be NULL */

    bucket_reader bucket; /* the owner sets its link */
    transfer transfer;
    parcel *leftover; /* an interrupted download, if there is no `resume_file` */
} download;

/* Of all parcels, from any source but the base model. */
static inline uint64_t download_received_bytes(const download *d) {
    return d->source->streams.receiving.bytes + d->bucket.bytes;
}

/* The link must be up. */
void download_ask(download *d, const msg_need *need, const spw_version *held);
/* Whether a parcel of this kind goes into the file from which a download can be resumed. */
static inline bool download_resumes(parcel_kind kind) {
    return kind != PARCEL_LAYOUT && kind != PARCEL_BASE && kind != PARCEL_SNAPSHOT;
}

/* Ends the transfer. After a failure, what has come is kept for the next. `why` may be NULL. */
void download_end(download *d, const spw_error *why);

/* Takes CURRENT, OFFER, HASHES, COMMITTED, WITHDRAWN or LINK. */
spw_status download_on_message(download *d, const message *m, spw_error *err);
void download_on_down(download *d);
void download_tick(download *d);
/* Call it once the loop has stopped. */
void download_close(download *d);
