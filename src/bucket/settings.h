/* Where a bucket is and how to sign for it, from the usual AWS variables and files. */
#pragma once

#include "base/file.h"

#define MAX_BUCKET_PREFIX 512
#define MAX_SESSION_TOKEN (8 * KIB)

typedef struct {
    char id[129], secret[257], session_token[MAX_SESSION_TOKEN + 1];
} bucket_keys;

typedef struct {
    char url[MAX_BUCKET_PREFIX + 80];   /* s3://BUCKET/PREFIX, for messages */
    char prefix[MAX_BUCKET_PREFIX + 2]; /* of every key: empty, or ending in a slash */
    bool is_secure;
    char host[384]; /* with its port, unless that is the scheme's own */
    char path[384]; /* up to and with the slash before a key */
    char region[64];
    char ca_file[PATH_MAX];
    bucket_keys keys;
} bucket_settings;

/* Both read files, so they can block. */
spw_status bucket_settings_load(const char *url, bucket_settings *out, spw_error *err);
/* Call it again to pick up keys that were renewed in the credentials file. */
spw_status bucket_keys_load(bucket_keys *out, spw_error *err);
