/* What a scenario may add to the simulator: shared links, relays, codec times and preemption.
 * Rates are bytes a second. */
#pragma once

#include "base/bytes.h"

/* Stands for no limit, but stays finite in sums and products. */
#define WAN_UNLIMITED 1e18

typedef struct {
    double bandwidth;     /* of its one link to the hub, each way, with headers */
    double lan_bandwidth; /* of its relay */
    double round_trip_ms, loss;
    bool cubic;
    double cdn_bandwidth; /* for the base model; zero if that cannot be had */
    bool is_lone;         /* its actors share nothing: each has such a link, and no relay */
} wan_region;

typedef struct {
    double write_bandwidth, read_bandwidth; /* the most that it takes, and gives to one follower */
    double request_ms;                      /* from a request's last byte to its answer */
} wan_bucket;

/* A sim_host's region, and its pause and preemption settings. */
typedef struct {
    uint32_t region;
    int64_t pause_ms, replace_ms;
    double preemptions_per_hour;
} wan_place;

/* How versions travel. */
typedef struct {
    uint32_t streams;
    bool relays;
    bool whole;         /* every version is a whole model, so a follower may skip some */
    int64_t extract_ms; /* the trainer is paused this long, and the bytes come out evenly */
    int64_t stall_ms;   /* if not 0, it pauses only this long, and extracts while it trains */
    int64_t decode_ms;  /* at the hub and at each follower, overlapping the transfer */
    int64_t stage_ms;   /* after the transfer and the decoding */
    int64_t anchor_decode_ms;
    bool joins; /* followers can start from a relay's snapshot, or from the base model */
    int64_t anchor_encode_ms, strong_hash_ms;
    uint64_t cumulative_bytes;
    bool bucket;
} wan_sync;

typedef struct {
    const wan_region *regions;
    size_t region_count;
    const wan_place *places;
    double uplink; /* the hub's, shared by all regions */
    double result_bytes_per_token;
    wan_sync sync;
    wan_bucket bucket;
    uint32_t warm_up_steps, measured_steps; /* neither is 0 */
} wan_scenario;

/* What a version on its way to an actor is waiting for. */
typedef enum {
    WAN_EXTRACTION,
    WAN_UPLINK,
    WAN_LINK,
    WAN_STREAMS,
    WAN_RELAY,
    WAN_ROUND_TRIPS,
    WAN_DECODING,
    WAN_BUCKET,
    WAN_LIMIT_COUNT
} wan_limit;

/* The first two are phases of the trainer. The rest are recorded for the first host only. */
typedef enum {
    WAN_TRAIN,
    WAN_EXTRACT,
    WAN_FETCH,
    WAN_STAGE,
    WAN_PAUSE,
    WAN_GENERATE,
    WAN_PHASE_COUNT
} wan_phase;

typedef struct {
    wan_phase phase;
    int64_t start_ms, end_ms;
} wan_span;

#define WAN_MAX_REGIONS 256
#define WAN_MAX_SPANS 128

/* Sums over the measured steps. */
typedef struct {
    int64_t elapsed_ms;
    uint64_t tokens;
    double sync_ms, syncs; /* from the end of training until an actor has staged the version */
    double waited_ms[WAN_LIMIT_COUNT];
    double crossed_bytes[WAN_MAX_REGIONS];
    double read_bytes; /* what followers read from the bucket, which is not among those */
    double join_bytes; /* of both, what went to followers that had yet to join */
    double uplink_bytes,
        written_bytes;                /* what the hub sent, and the part that went to the bucket */
    double reads, writes;             /* requests to the bucket */
    double stored_bytes;              /* at the end */
    wan_span timeline[WAN_MAX_SPANS]; /* of the first lag + 1 steps */
    size_t span_count;
} wan_result;

/* ---- links.c: TCP as the WAN benchmark found it ---------------------------------------------- */

/* The payload that a busy link carries. */
double link_goodput(double bandwidth);
/* The most payload that one stream carries to a region. */
double link_stream_limit(const wan_region *region);
/* The time that a transfer loses to slow start after its streams have been idle. */
double link_restart_ms(const wan_region *region, uint32_t streams);
/* The max-min fair rate: the highest cap per flow at which the demands fit the capacity. */
double link_fair_level(const double *demands, size_t count, double capacity);
