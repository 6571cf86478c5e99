/* A hub in this process, and clients that reach it over loopback. Any failure fails the test. */
#pragma once

#include "held_worker.h"
#include "hub/assembly.h"
#include "synthetic.h"
#include "testing.h"

/* Long enough for the slowest sanitizer on a busy machine. */
#define PATIENCE_MS 60000

typedef struct {
    char folder[64];
    char listen[32]; /* the port is kept over restarts */
    char trainer[96], actor[96];
    uint64_t max_disk;
    hub *hub;
} loopback;

void loopback_open(loopback *run, uint64_t max_disk);
void loopback_stop(loopback *run);
void loopback_start(loopback *run);
void loopback_close(loopback *run);

spw_client_options loopback_options(const char *hub_url);
/* It is ready for a version. */
spw_publisher *loopback_publisher(const loopback *run);
spw_follower *loopback_follower(const loopback *run);

void begin_version(spw_publisher *p, const model *weights);
void put_tensors(spw_publisher *p, const model *weights);
spw_version publish_version(spw_publisher *p, const model *weights);

/* Applies updates to `engine`, which has the right tensors, until it is at that version. */
void follow_to(spw_follower *f, model *engine, int64_t number);
/* The same for a follower that has no engine yet, and compares the weights. */
void assert_follows_to(spw_follower *f, const model *weights, int64_t number);

static inline peer *peer_of(const hub *h, uint64_t id) {
    return roster_find(&h->access.roster, id);
}

static inline const served_client *served_as(const hub *h, uint64_t id) {
    return serve_client(&h->serving, peer_of(h, id));
}

/* Waits until a condition holds under a loop's lock. */
#define AWAIT(loop, condition)                                                                     \
    do {                                                                                           \
        const int64_t deadline_ = clock_ms() + PATIENCE_MS;                                        \
        bool met_;                                                                                 \
        monitor_lock(&(loop)->lock);                                                               \
        while (!(met_ = (condition)) && monitor_wait_until(&(loop)->lock, deadline_)) {            \
        }                                                                                          \
        monitor_unlock(&(loop)->lock);                                                             \
        if (!met_) {                                                                               \
            fail_msg("gave up waiting for %s", #condition);                                        \
            __builtin_unreachable();                                                               \
        }                                                                                          \
    } while (0)
