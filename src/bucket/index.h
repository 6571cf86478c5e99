/* The bucket's layout, as docs/internals/bucket.md specifies it. One object, the index, says what
 * the bucket holds and which hub has the run. It is only ever written on the condition that it has
 * not changed, which is what keeps a second hub out. */
#pragma once

#include "bucket/contents.h"
#include "bucket/s3.h"

#include <jansson.h>

#define BUCKET_FORMAT 1
#define INDEX_KEY "run.json.zst"
#define PARTS_FOLDER "parts/"
#define PINS_FOLDER "pins/"
#define MAX_BUCKET_INDEX (64 * MIB)

/* Which hub has the run. */
typedef struct {
    uint64_t epoch;        /* counts the starts of hubs */
    uint64_t process;      /* random for each start */
    uint64_t folder;       /* random for each run folder */
    int64_t first_free;    /* that folder gives no lower number to a new version */
    int64_t last_reserved; /* nor a higher one, so that its successor can begin above this */
    int64_t newest;        /* its newest version, which the bucket may lack */
} bucket_owner;

/* All zeros is empty. */
typedef struct {
    bucket_owner owner;
    uint64_t serial; /* counts the writes, so that no two have the same ETag */
    json_t *secrets; /* the text of each file, by its name */
    bucket_contents contents;
    s3_tag tag; /* as read or written last; empty if the bucket has no index */
} bucket_index;

void index_free(bucket_index *index);

spw_status index_encode(const bucket_index *index, buffer *out, spw_error *err);
/* `out` must be empty. The caller frees it, even after a failure. SPW_REFUSED means a newer format.
 */
spw_status index_decode(slice stored, bucket_index *out, spw_error *err);

/* Reads it into `out`, which must be empty. If it still has the tag `known`, only that is set. */
spw_status index_read(const s3_session *s, const s3_tag *known, bucket_index *out, spw_error *err);
/* Writes it if its tag is still the bucket's. SPW_MISMATCH if not. */
spw_status index_write(const s3_session *s, bucket_index *index, spw_error *err);

typedef struct {
    char text[48];
} object_key;

object_key part_key(uint64_t id, uint64_t part);
/* Takes a name in PARTS_FOLDER. False unless part_key() would give it. */
bool part_key_parse(const char *name, uint64_t *id, uint64_t *part);
