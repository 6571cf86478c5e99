/* The hub's HTTP routes, and who may read them. */
#pragma once

#include "hub/http.h"
#include "hub/hub.h"

#include <jansson.h>

/* What was last taken from the hub. */
typedef struct {
    json_t *(*describe)(const hub *h);
    json_t *value;
    int64_t stale_at;
} web_snapshot;

typedef struct {
    http_server server;
    bool needs_token;
    char page[sizeof(address_text) + 16]; /* its URL, or empty if nothing is served */
    char page_fields[320];
    web_snapshot status, timeline, health; /* the server's thread's, but for one that is wanted */
    monitor lock;
    web_snapshot *wanted; /* of the loop, at the end of its turn */
} web;

/* `at` is NULL for the default. Call web_close() even if this fails, once the loop has stopped. */
spw_status web_open(hub *h, const char *at, spw_error *err);
spw_status web_start(hub *h, spw_error *err);
void web_settle(hub *h);
void web_close(hub *h);

/* metrics.c: the status, in Prometheus's text format. */
void metrics_write(const json_t *status, buffer *out);
