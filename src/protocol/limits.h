/* The sizes and times that both ends of a connection rely on. */
#pragma once

#include "base/bytes.h"

#define MAX_NAME 64
#define MAX_STREAMS 64
#define MAX_PARTS 1024
#define MAX_PASSES 4096

#define PIECE_BYTES (32 * KIB)
#define MAX_PIECES ((uint64_t)1 << 26) /* 2 TiB */
#define MAX_HASHES 256                 /* in one message */
#define MAX_WANTED_RANGES 1024
#define MAX_LACKING_BYTES (64 * KIB) /* a bit for each tensor */
/* A relay may learn of a parcel after its followers do, so it waits this long to send MISSING. */
#define MISSING_GRACE_MS 1000

#define MAX_PAYLOAD_BYTES (16 * MIB)
#define MAX_FAILURE_TEXT 255
#define MAX_RESULT_VERSIONS 256
#define MAX_OPEN_BATCHES 256
#define MAX_OPEN_JOBS 262144
#define MAX_OPEN_JOB_BYTES GIB
#define MAX_HELD_LEASES 8192
/* The hub uses these where a publisher's options have zero. */
#define DEFAULT_MAX_ATTEMPTS 3
#define DEFAULT_JOB_DEADLINE_MS (60 * 60 * 1000)
#define RENEW_EVERY_MS 500
#define SHORTEST_LEASE_MS (4 * RENEW_EVERY_MS)
