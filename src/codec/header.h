/* A delta's header, which names its base, and its trailer, which has the result's digest. */
#pragma once

#include "checkpoint/manifest.h"
#include "codec/record.h"

typedef struct {
    bool has_base; /* false for an anchor */
    spw_digest base;
    manifest manifest; /* side files that the base already has come without contents */
} delta_header;

/* `base` and `base_digest` are NULL for an anchor. */
spw_status header_write(buffer *record, const manifest *next, const manifest *base,
                        const spw_digest *base_digest, spw_error *err);
spw_status header_read(slice record, delta_header *out, spw_error *err);

spw_status trailer_write(buffer *record, const spw_digest *digest, spw_error *err);
spw_status trailer_read(slice record, spw_digest *digest, spw_error *err);
