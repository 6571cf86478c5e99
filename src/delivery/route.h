/* The quickest way from what a client holds to the version that it wants. */
#pragma once

#include "store/catalog.h"

typedef struct {
    const spw_digest *digest; /* of the weights held, or NULL */
    int64_t number;           /* their version, or SPW_NO_VERSION for a seed */
    int64_t goal;
    /* In bytes a second: of files downloaded, and of weights decoded. Zero selects a default. */
    uint64_t bandwidth, decode_rate;
    uint32_t round_trip_us;
} route_request;

typedef enum {
    ROUTE_NONE, /* the goal cannot be reached */
    ROUTE_ARRIVED,
    ROUTE_FETCH
} route_verdict;

/* With ROUTE_FETCH, `next` is the first file on the way, or a layout. */
route_verdict route_find(const catalog *c, const route_request *request, file_key *next);
