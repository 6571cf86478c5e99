/* Applies a delta's segments, in any order, and checks the result. */
#pragma once

#include "codec/journal.h"
#include "codec/segment.h"

/* All that these point to must outlive the applier. */
typedef struct {
    codec *codec;
    const model *base; /* NULL for an anchor; may be `target` itself */
    model *target;     /* with the tensors that the delta's header lists */
    journal *undo;     /* for changes to the tensors that `target` borrows */
    progress *progress;
} applier_config;

typedef struct applier applier;

spw_status applier_open(const applier_config *config, applier **out, spw_error *err);
void applier_close(applier *a);

/* Give as many segments at once as are at hand, to keep every thread busy. After a failure the
 * target is partly changed, and the applier can only be closed. */
spw_status applier_feed(applier *a, const slice *records, size_t count, spw_error *err);

/* Feeds the segments that come next in a file, and reads the trailer after them. */
spw_status applier_feed_file(applier *a, delta_reader *in, spw_digest *expected, spw_error *err);

/* Checks that every element came exactly once, and reports the result's digest and what changed.
 * SPW_MISMATCH if `expected` is given and the digest differs from it. */
spw_status applier_finish(applier *a, const spw_digest *expected, spw_delta_stats *stats,
                          spw_error *err);
