/* Makes one ordinary delta of a sharded publisher's portions while they arrive, and applies it to
 * the hub's copy of the weights, which alone can tell the whole digest. */
#pragma once

#include "hub/publish/upload.h"

/* Runs on the verifier's worker, without the lock. It leaves the replica's step checked. */
spw_status merge_portions(incoming_upload *u, storage *s, replica *r, spw_error *err);
