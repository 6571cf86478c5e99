/* The four S3 requests that Sparrow makes. They block, and their keys are under the prefix.
 *
 * SPW_UNREACHABLE may pass, SPW_DENIED needs the operator, and SPW_MISMATCH means that a write's
 * condition did not hold. Errors name the store's error code, and never quote a request. */
#pragma once

#include "bucket/settings.h"
#include "net/https.h"

typedef struct {
    const bucket_settings *settings;
    https_client *client;
    int64_t patience_ms; /* a request that fails with SPW_UNREACHABLE is repeated for this long */
} s3_session;

/* An object's ETag. It is empty if there is no such object. */
typedef struct {
    char text[128];
} s3_tag;

/* With `condition`, it writes only over the object with that tag. `out` may be NULL. */
spw_status s3_put(const s3_session *s, const char *key, slice body, const s3_tag *condition,
                  s3_tag *out, spw_error *err);
/* Replaces `body`, unless the object's tag is still `*tag`, and sets `*tag`. */
spw_status s3_get(const s3_session *s, const char *key, uint64_t limit, buffer *body, s3_tag *tag,
                  spw_error *err);
spw_status s3_delete(const s3_session *s, const char *key, spw_error *err);

typedef spw_status (*s3_visitor)(void *context, const char *name, spw_error *err);

/* Gives the name of each object in `folder`, which ends in a slash. */
spw_status s3_list(const s3_session *s, const char *folder, s3_visitor visit, void *context,
                   spw_error *err);

typedef spw_status (*s3_task)(const s3_session *s, void *context, size_t index, spw_error *err);

/* Runs the task for each index below `count`, on several connections at once. */
spw_status s3_in_parallel(const s3_session *s, size_t count, s3_task task, void *context,
                          spw_error *err);
