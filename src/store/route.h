/* The quickest way from what a client holds to the version that it wants. */
#pragma once

#include "store/store.h"

typedef struct {
    const spw_digest *digest; /* of the weights held, or NULL */
    int64_t number;           /* their version, or SPW_NO_VERSION for a seed */
    int64_t goal;
    /* In bytes a second, of files and of weights under a delta. Zero means a guess. */
    uint64_t bandwidth, decode_rate;
    uint32_t round_trip_us;
} route_request;

typedef enum {
    ROUTE_NONE, /* the goal cannot be reached */
    ROUTE_ARRIVED,
    ROUTE_DELTA,
    ROUTE_ANCHOR,
    ROUTE_COVER /* the weights are this version's */
} route_kind;

typedef struct {
    route_kind kind;
    int64_t number;
} route_step;

route_step store_next_step(const store *s, const route_request *request);
