/* What a client can be offered, and by whom. These numbers go on the wire. */
#pragma once

typedef enum {
    PARCEL_DELTA = 0,
    PARCEL_ANCHOR = 1,
    PARCEL_LAYOUT = 2, /* a version's header and side files, for a client that has its weights */
    /* The rest need FEATURE_JOINS. */
    PARCEL_BASE = 3,       /* version 0's layout, and the tensors that a copy of the base lacks */
    PARCEL_CUMULATIVE = 4, /* one delta from version 0 to a recent one */
    PARCEL_SNAPSHOT = 5    /* an anchor that a relay makes, so it has no hashes from the hub */
} parcel_kind;

/* Who has a parcel. Without FEATURE_JOINS, a follower finds out by asking its relay. */
typedef enum {
    VIA_UNKNOWN = 0,
    VIA_RELAY = 1,
    VIA_HUB = 2,
    VIA_BUCKET = 3 /* needs FEATURE_BUCKET */
} parcel_source;

/* Why a follower has left the bucket. */
typedef enum {
    BUCKET_UNREACHABLE = 0,
    BUCKET_LACKS_PART = 1,
    BUCKET_PART_IS_WRONG = 2
} bucket_fault;

/* Whether a client that is starting can get the run's base model. */
typedef enum {
    BASE_UNAVAILABLE = 0,
    BASE_FETCHABLE = 1, /* from the repository, if the hub names one */
    BASE_AT_HAND = 2    /* it has a checkpoint that may be the base */
} base_access;
