/* Reads a parcel as a delta file while it arrives, on a thread that does not hold the lock. */
#pragma once

#include "codec/record.h"
#include "net/parcel.h"

/* It borrows the parcel and its file, so there is nothing to close. */
typedef struct {
    delta_reader reader;
    loop *loop;
    const parcel *parcel;
    int64_t waited_ms;
} arrival;

/* Reads fail if the parcel fails, and with SPW_CANCELLED once the loop stops. */
spw_status arrival_start(arrival *a, loop *l, const parcel *p, spw_error *err);
