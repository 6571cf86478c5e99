/* Merges a sharded publisher's portions into one ordinary delta while they arrive. It applies the
 * delta to the hub's copy of the weights, because only a whole copy can give the digest. */
#pragma once

#include "hub/publish/upload.h"

/* Runs on the verifier's worker, without the lock. The caller commits or aborts the step. */
spw_status merge_portions(incoming_upload *u, storage *s, replica *r, spw_error *err);
