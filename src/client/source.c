#include "client/source.h"

#define REDIAL_MS 500
#define RELAY_STALL_MS 3000

spw_status source_open(source *s, hub_link *link, spw_error *err) {
    *s = (source){.link = link};
    streams_open(&s->streams, link->loop);
    return random_fill(&s->alias, sizeof s->alias, err);
}

static bool uses_relay(const source *s) {
    return s->relay && !s->bypassing;
}

/* The parcel keeps what it has, and the next streams fetch the rest. */
static void close_streams(source *s) {
    parcel *p = s->streams.receiving.parcel ? parcel_retain(s->streams.receiving.parcel) : NULL;
    streams_reset(&s->streams);
    streams_want(&s->streams, p);
    parcel_release(&p);
    s->relay_endpoints.count = 0;
    s->dial_at = 0;
}

void source_reset(source *s) {
    close_streams(s);
    s->assigned = s->bypassing = false;
    s->relay = 0;
}

void source_assign(source *s, const msg_source *m) {
    if (m->relay != s->relay)
        source_reset(s);
    s->assigned = true;
    s->hub_streams = m->hub_streams;
    s->relay = m->relay;
    s->relay_url = m->relay_url;
    s->relay_streams = m->relay_streams ? m->relay_streams : s->link->hello.streams;
}

void source_want(source *s, parcel *p) {
    streams_want(&s->streams, p);
}

void source_end_bypass(source *s) {
    if (s->bypassing)
        close_streams(s);
    s->bypassing = false;
}

static void give_up_relay(source *s, const char *why) {
    log_line(s->link->log, "leaving the relay at %s: %s",
             address_format(&s->relay_url.address).text, why);
    if (s->link->up)
        conn_send(s->link->up, &(message){MSG_RELAY_FAILED, .relay_failed = s->relay});
    source_reset(s);
}

static void watch_relay(source *s) {
    parcel *p = s->streams.receiving.parcel;
    if (p && p->forged) {
        p->forged = false;
        give_up_relay(s, "it sent a piece that is not the hub's");
    } else if (s->streams.last_loss.status != SPW_OK && s->streams.count == 0) {
        give_up_relay(s, s->streams.last_loss.message);
    } else if (s->streams.receiving.missing) {
        close_streams(s);
        s->bypassing = true;
    } else if (streams_stalled_ms(&s->streams) > RELAY_STALL_MS) {
        give_up_relay(s, "it has stalled");
    }
}

static spw_status dial_streams(source *s, size_t wanted, spw_error *err) {
    hub_link *link = s->link;
    if (uses_relay(s) && s->relay_endpoints.count == 0) {
        /* A look-up that has finished may be of a relay that this side has since left. */
        if (!lookup_poll(&s->lookup, link->loop, &s->relay_url, NULL) ||
            !token_equal(&s->lookup.url.token, &s->relay_url.token))
            return SPW_OK;
        s->relay_endpoints = s->lookup.endpoints;
        TRY(error_copy(err, &s->lookup.failure));
    }
    s->dial_at = link->loop->now + REDIAL_MS;
    while (link->up && s->streams.count < wanted) {
        if (!uses_relay(s)) {
            TRY(streams_dial(&s->streams, link->tls, &link->endpoints.items[link->attempt],
                             &link->url, link->hello.client, err));
            continue;
        }
        /* Only some of a name's addresses may work, so the streams are spread over all of them. */
        const endpoint_list *choices = &s->relay_endpoints;
        TRY(streams_dial(&s->streams, link->tls, &choices->items[s->streams.count % choices->count],
                         &s->relay_url, s->alias, err));
    }
    return SPW_OK;
}

void source_tick(source *s, parcel *offered) {
    if (s->assigned && uses_relay(s))
        watch_relay(s);
    if (!s->assigned)
        return;
    int64_t now = s->link->loop->now;
    size_t wanted = uses_relay(s) ? s->relay_streams : s->hub_streams;
    streams_trim(&s->streams, wanted);
    if (s->streams.count < wanted && now >= s->dial_at) {
        s->streams.last_loss.status = SPW_OK;
        dial_streams(s, wanted, &s->streams.last_loss);
    }
    streams_tick(&s->streams);
    streams_send(&s->streams, offered);
}
