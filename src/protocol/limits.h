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

/* A bucket holds a file as parts of this size. A link is a signed URL for one of them. */
#ifndef PART_PIECES /* Only an emulation in miniature changes it, as it is part of the format. */
#define PART_PIECES 64
#endif
#define PART_BYTES (PART_PIECES * PIECE_BYTES)
#define MAX_FILE_PARTS (MAX_PIECES / PART_PIECES)
#define MAX_LINK_BYTES (32 * KIB)
#define LINK_WINDOW 32 /* how many parts ahead a follower gets links */

static inline uint64_t parts_in(uint64_t bytes) {
    return (bytes + PART_BYTES - 1) / PART_BYTES;
}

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
