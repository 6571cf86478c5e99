/* The hub's HTTP routes, and who may read them. They are served on a thread of their own, which
 * never takes the loop's lock: it asks the loop for a snapshot. */
#pragma once

#include "base/log.h"
#include "hub/status/activity.h"
#include "hub/status/http.h"

#include <jansson.h>

struct web;

typedef struct {
    json_t *(*describe)(const struct web *w);
    json_t *value;
    int64_t stale_at;
} web_snapshot;

typedef struct web {
    /* The owner sets these. */
    loop *loop;
    const logger *log;
    const char *folder;
    const activity *activity;

    http_server server;
    bool needs_token;
    char page[sizeof(address_text) + 16]; /* its URL, or empty if nothing is served */
    char page_fields[320];
    /* The HTTP thread owns these, except for the one that `wanted` points to. */
    web_snapshot status, timeline, health;
    monitor lock;         /* guards `wanted` */
    web_snapshot *wanted; /* the loop fills it at the end of its turn */
} web;

/* `at` is NULL for the default. Call web_close() even if this fails, once the loop has stopped. */
spw_status web_open(web *w, const char *at, spw_error *err);
/* `advertised` names this machine, if the server listens everywhere. */
spw_status web_start(web *w, const address *advertised, spw_error *err);
void web_tick(web *w);
/* Call it before the loop stops, as the server's thread may be waiting for the loop. */
void web_stop(web *w);
void web_close(web *w);
