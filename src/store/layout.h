/* A layout gives a client that has some version's weights, from a seed, the rest of that version:
 * its shards and side files. It is put together from the headers of stored files. */
#pragma once

#include "store/store.h"

/* The versions whose headers to read, copied from the catalog so that a worker need not use it. */
typedef struct {
    int64_t number, newest_anchor, oldest;
} layout_plan;

/* The catalog must have that version. */
layout_plan layout_plan_for(const catalog *c, int64_t number);

/* Writes a preamble and a header to an empty file. */
spw_status layout_write(const blobs *b, const layout_plan *plan, file *out, spw_error *err);
