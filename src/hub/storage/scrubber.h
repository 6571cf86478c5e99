/* Reads the stored versions in the background, again and again and at a bounded rate, to find
 * damage while RAM still has a sound copy. It writes damaged records again from the catalog, and
 * marks damaged deltas and anchors for the verifier. */
#pragma once

#include "hub/storage/storage.h"
#include "store/scan.h"
#include "store/version_record.h"

typedef enum {
    SCRUB_RESTING,
    SCRUB_RECORD,
    SCRUB_DELTA,
    SCRUB_ANCHOR
} scrub_stage;

/* Set `storage`, and zero the rest. */
typedef struct {
    storage *storage;
    int64_t number; /* a pass goes from the newest version, which matters most, to the oldest */
    scrub_stage stage;
    int64_t due_at, pass_began_at, next_pass_at;
    bool record_is_damaged; /* it has been counted, and is yet to be written */

    /* While `busy` is set, the fields from `task` on belong to a worker. */
    bool busy;
    task task;
    catalog_entry entry;
    file_scan scan;
    version_record_state record;
    uint64_t read_bytes;
    int64_t requested;
    spw_status status;
} scrubber;

/* Needs the loop's lock. */
void scrubber_tick(scrubber *s);
