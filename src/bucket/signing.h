/* AWS Signature Version 4, in the query. The hub's own requests are signed as followers' links
 * are, so no header holds a secret that a redirect could pass on. libcurl cannot sign this way. */
#pragma once

#include "bucket/settings.h"

#include <time.h>

#define SIGNATURE_SECONDS 3600

typedef struct {
    const char *name, *value;
} name_value;

/* Both lists end at the first NULL name. Their names are in lower case, and in order. */
typedef struct {
    const char *method;
    const char *key; /* under the prefix; NULL for the bucket itself */
    name_value query[4];
    name_value headers[3];
} s3_call;

/* Replaces `out` with the URL and its NUL. It does no I/O. */
void signing_write_url(const bucket_settings *b, const s3_call *call, time_t now, buffer *out);
