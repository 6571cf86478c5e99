/* Which files a bucket holds, and which versions they rebuild. There is no I/O here. */
#pragma once

#include "protocol/fetching.h"
#include "store/catalog.h"

#define MAX_BUCKET_FILES 65536

typedef struct {
    uint64_t id;      /* random, so no two uploads ever share an object */
    parcel_kind kind; /* a delta, an anchor or a cumulative delta */
    uint64_t bytes;
    catalog_entry entry; /* of the version that it leads to */
    int64_t retired_at;  /* in Unix time, since when nothing has needed it; or zero */
} bucket_file;

/* All zeros is empty. Pointers into it are valid until it next changes. */
typedef struct {
    bucket_file *files; /* by version, and then in the order of their upload */
    size_t count, capacity;
} bucket_contents;

spw_status contents_add(bucket_contents *c, const bucket_file *f, spw_error *err);
void contents_remove(bucket_contents *c, const bucket_file *f);
/* `to` must be empty. */
spw_status contents_copy(bucket_contents *to, const bucket_contents *from, spw_error *err);
void contents_free(bucket_contents *c);

/* Each gives NULL if there is none. */
const bucket_file *contents_find(const bucket_contents *c, parcel_kind kind, int64_t number);
const bucket_file *contents_find_id(const bucket_contents *c, uint64_t id);

/* The last file on the way to a version: a start if there is one, and otherwise its delta. A
 * cumulative delta counts only beside the base's anchor. */
const bucket_file *contents_last_step(const bucket_contents *c, int64_t number);
/* The version that a file needs, or SPW_NO_VERSION for an anchor. */
int64_t bucket_file_needs(const bucket_file *f);

/* The way to a version: a start, and the deltas after it. */
typedef struct {
    const bucket_file *start; /* NULL if the version cannot be rebuilt */
    uint64_t steps, step_bytes;
} bucket_chain;

bucket_chain contents_chain(const bucket_contents *c, int64_t number);
/* The newest version that can be rebuilt, or SPW_NO_VERSION. */
int64_t contents_newest(const bucket_contents *c);
uint64_t contents_bytes(const bucket_contents *c);

/* What must stay, apart from the base and the newest version. */
typedef struct {
    const catalog *hub; /* whose versions stay, since followers may be sent for them */
    const int64_t *pins;
    size_t pin_count;
} bucket_needs;

/* Retires what is no longer needed, and takes back what is needed again. */
spw_status contents_retire(bucket_contents *c, const bucket_needs *needs, int64_t now,
                           spw_error *err);
/* Removes the files that were retired at that time or before. Returns whether there was one. */
bool contents_drop_retired(bucket_contents *c, int64_t time);
