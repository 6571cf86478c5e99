/* Requests to a web server, through libcurl. They block. No message here quotes a URL, since a
 * signed one is a secret. */
#pragma once

#include "base/bytes.h"

/* Tells a slow call to give up. It is polled, from any thread. All zeros never cancels. */
typedef struct {
    bool (*is_set)(const void *context);
    const void *context;
} cancel_flag;

static inline bool cancel_is_set(cancel_flag cancel) {
    return cancel.is_set && cancel.is_set(cancel.context);
}

/* It keeps its connections between requests. One thread at a time may use it. */
typedef struct {
    cancel_flag cancel; /* the owner sets this, and zeros the rest */
    void *easy, *multi;
} https_client;

typedef struct {
    const char *method, *url;
    const char *headers[4]; /* "Name: value", until the first NULL */
    slice body;             /* of a PUT */
    const char *ca_file;    /* or NULL or "" for the system's certificates */
    uint64_t from, to;      /* the bytes to get, unless `to` is zero */
    /* Gets the body of a successful response as it arrives. It may be NULL. */
    spw_status (*take)(void *owner, slice data, spw_error *err);
    void *owner;
} https_request;

typedef struct {
    long status;
    char etag[128];
    char region[64];       /* where S3 says that the bucket is */
    char error_body[2048]; /* its start, unless the request succeeded */
} https_response;

/* Any response is SPW_OK. Only a GET follows redirects, and never from HTTPS to HTTP.
 * SPW_UNREACHABLE is worth another try, and SPW_DENIED means an untrusted certificate. */
spw_status https_perform(https_client *c, const https_request *request, https_response *out,
                         spw_error *err);
void https_close(https_client *c);
