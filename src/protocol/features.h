/* How hubs, relays and clients of different releases agree on what a connection may carry. */
#pragma once

#include "protocol/limits.h"

/* One bit for each addition to protocol 1 that the other end must understand. */
typedef uint64_t feature_set;

#define FEATURE_FRAGMENTS ((feature_set)1 << 0) /* small frames pass jobs and results */
#define FEATURE_RECALL ((feature_set)1 << 1)    /* actors hand back jobs that have not started */
#define FEATURE_REFUSAL ((feature_set)1 << 2)   /* trainers refuse results; clients get notices */
#define FEATURE_TASKS ((feature_set)1 << 3)     /* jobs go only to actors with the trainer's task */
#define FEATURE_PASSES ((feature_set)1 << 4)    /* a relay admits only those whom the hub names */
#define FEATURE_OUTDATED ((feature_set)1 << 5)  /* a publisher hears of another's version */
#define FEATURE_JOINS ((feature_set)1 << 6)     /* followers start from a relay or the base model */
#define FEATURE_BUCKET ((feature_set)1 << 7)    /* followers read files from a bucket */
#define FEATURE_CURVES ((feature_set)1 << 8)  /* trainers report rewards, and time spent on them */
#define FEATURE_SINGLES ((feature_set)1 << 9) /* trainers release jobs one by one */
#define FEATURE_INTEGERS ((feature_set)1 << 10) /* deltas may have the block encoding `integer` */

#define KNOWN_FEATURES                                                                             \
    (FEATURE_FRAGMENTS | FEATURE_RECALL | FEATURE_REFUSAL | FEATURE_TASKS | FEATURE_PASSES |       \
     FEATURE_OUTDATED | FEATURE_JOINS | FEATURE_BUCKET | FEATURE_CURVES | FEATURE_SINGLES |        \
     FEATURE_INTEGERS)

/* What one end announces in HELLO or WELCOME. The first release sends none of it: all zeros. */
typedef struct {
    char release[MAX_NAME + 1];
    feature_set offered;
    feature_set required; /* it refuses a peer that lacks any of these */
} capabilities;

capabilities capabilities_of_this_release(void);

/* Gives the features that both ends offer. Fails with SPW_REFUSED, and says what to install, if
 * one of them lacks a feature that the other requires. */
spw_status features_agree(const capabilities *server, const capabilities *client,
                          feature_set *agreed, spw_error *err);
