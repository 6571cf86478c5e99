/* Deltas in RAM, as lists of records. */
#pragma once

#include "codec/replica.h"

/* All zeros is an empty one. */
typedef struct {
    buffer *records;
    size_t count, capacity;
} record_list;

record_sink record_list_sink(record_list *list);
void record_list_free(record_list *list);

/* Appends the header, segments and trailer. `base` is NULL for an anchor. */
spw_delta_stats encode_delta(codec *c, const model *base, const model *next, spw_encoding encoding,
                             record_list *out);

/* Applies and checks a whole delta, and leaves the step for the caller to commit or abort. */
spw_status stage_delta(replica *r, const record_list *delta, spw_error *err);

/* Makes a record's checksum right again after its body was changed. */
void reseal_record(buffer *record);
