/* What the lab's clients share. Each keeps its connections warm, takes orders as lines on stdin,
 * and reports as lines of JSON on stdout. A failure ends it. */
#pragma once

#include "net/tls.h"

#include <inttypes.h>
#include <stdio.h>

/* A step of the work that takes longer has hung. */
#define PATIENCE_MS 120000

typedef struct {
    spw_client_options options;
    bool mirror; /* a follower keeps an engine's copy of the weights, and reports its hash */
} driver_settings;

/* Takes NAME=VALUE for hub, name, scratch, seed, region, relay, keep and mirror. */
driver_settings driver_parse(int argc, char **argv);

void driver_check(spw_status status, const spw_error *err);

/* The next line of stdin without its end, valid until the next call. NULL once there is none. */
const char *driver_next_order(void);

/* Seconds on the monotonic clock, which namespaces share. */
double driver_clock(void);

typedef struct {
    char text[2 * sizeof(sha256) + 1];
} hash_text;

hash_text driver_hash(slice data);
