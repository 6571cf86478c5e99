/* Many actors on one thread. They speak the real protocol and download every version, but they
 * neither decode it nor generate: a job is a wait of 0.5 to 1.5 s. They activate in flight. */
#pragma once

#include "base/bytes.h"

#define CROWD_CAPACITY 4
#define CROWD_RESULT_BYTES (8 * KIB)

typedef struct crowd crowd;

typedef struct {
    size_t connected; /* now, with a stream open */
    uint64_t acknowledged, refused, revoked, disconnections;
    uint64_t versions_fetched, bytes_fetched;
    /* Each holds uint32_t milliseconds: from a slot falling free to its next job, and from a
     * result's sending to its acknowledgement. */
    buffer lease_waits, acknowledgement_waits;
} crowd_tally;

/* Each actor starts with `first` active. */
spw_status crowd_open(const char *hub, size_t count, const spw_version *first, crowd **out,
                      spw_error *err);
/* Takes what has been counted since the last call. The caller frees the buffers. */
crowd_tally crowd_take_tally(crowd *c);
void crowd_close(crowd *c);
