/* The parts of the hub that the status reads. It changes none of them. */
#pragma once

#include "hub/jobs/jobs.h"

typedef struct {
    const loop *loop;
    const roster *roster;
    const catalog *catalog;
    const incoming_upload *upload;
    const serving *serving;
    const job_service *jobs;
} hub_view;

/* NULL if the peer has no relay. */
static inline const peer *view_relay(const hub_view *view, const peer *p) {
    return roster_find_number(view->roster, serve_client(view->serving, p)->told_relay);
}

/* Where its last parcel really came from: "hub", "relay", "base" or "bucket". */
static inline const char *view_source(const hub_view *view, const peer *p) {
    const served_client *c = serve_client(view->serving, p);
    if (c->delivery.parcel && c->delivery.kind == PARCEL_BASE)
        return "base";
    if (c->bucket.is_source)
        return "bucket";
    return c->told_relay && p->streams.sending.bytes == c->sent_before ? "relay" : "hub";
}
