#include "client/source.h"

#define REDIAL_MS 500
#define RELAY_STALL_MS 3000
/* A relay writes no snapshot while it takes a step, and may hear of one late. */
#define SNAPSHOT_STALL_MS 600000
#define SNAPSHOT_MISSING_MS 5000
/* The slowest link on which a relay is not taken to have stalled, in bytes a millisecond. */
#define SLOWEST_LINK 125
#define FIRST_WARNING_MS 10000
/* The hub may hold a transfer back for a while, in favour of another. */
#define LEAST_STALL_LIMIT_MS 60000

spw_status source_open(source *s, hub_link *link, spw_error *err) {
    *s = (source){.link = link};
    streams_open(&s->streams, link->loop);
    return random_fill(&s->alias, sizeof s->alias, err);
}

/* The parcel keeps what it has, and the next streams fetch the rest. */
static void close_streams(source *s) {
    parcel *p = s->streams.receiving.parcel ? parcel_retain(s->streams.receiving.parcel) : NULL;
    streams_reset(&s->streams);
    streams_want(&s->streams, p);
    parcel_release(&p);
    s->relay_endpoints.count = 0;
    s->dial_at = 0;
    s->streamless_since = s->link->loop->now;
}

void source_reset(source *s) {
    close_streams(s);
    s->assigned = s->bypassing = false;
    s->relay = 0;
}

void source_assign(source *s, const msg_source *m) {
    if (m->relay != s->relay)
        source_reset(s);
    if (!s->assigned)
        s->streamless_since = s->link->loop->now;
    s->assigned = true;
    s->hub_streams = m->hub_streams;
    s->relay = m->relay;
    s->relay_url = m->relay_url;
    s->relay_patience_ms = m->relay_patience_ms;
    s->relay_streams = m->relay_streams ? m->relay_streams : s->link->hello.streams;
}

void source_want(source *s, parcel *p) {
    streams_want(&s->streams, p);
}

void source_set_bypass(source *s, bool bypassing) {
    if (s->relay && s->bypassing != bypassing)
        close_streams(s);
    s->bypassing = s->relay && bypassing;
}

void source_give_up_relay(source *s, const char *why) {
    if (!s->relay)
        return;
    log_line(s->link->log, "leaving the relay at %s: %s",
             address_format(&s->relay_url.address).text, why);
    if (s->link->up)
        conn_send(s->link->up, &(message){MSG_RELAY_FAILED, .relay_failed = s->relay});
    source_reset(s);
}

/* A relay has to ask the hub too, and then gets a piece on each of its streams at once. */
static bool relay_has_stalled(const source *s) {
    const parcel *p = s->streams.receiving.parcel;
    const int64_t beyond = streams_stalled_ms(&s->streams) - s->relay_patience_ms -
                           (p && p->unhashed ? SNAPSHOT_STALL_MS : RELAY_STALL_MS);
    if (beyond <= 0)
        return false;
    const conn *to_relay = s->streams.count ? s->streams.streams[0].conn : NULL;
    const int64_t round_trips = conn_allowance_ms(s->link->up) + conn_allowance_ms(to_relay);
    const uint64_t rate = max_u64(s->bandwidth / 1000, SLOWEST_LINK);
    return beyond > round_trips + (int64_t)(s->link->hello.streams * PIECE_BYTES / rate);
}

/* A firewall or a proxy may let the control connection through, and no stream or no data. */
static void watch_hub_streams(source *s, const parcel *offered) {
    hub_link *link = s->link;
    const int64_t now = link->loop->now;
    const parcel *wanted = s->streams.receiving.parcel;
    const bool has_work = offered || (wanted && !parcel_complete(wanted));
    if (!has_work || streams_open_count(&s->streams))
        s->streamless_since = now;
    const int64_t streamless = now - s->streamless_since, stalled = streams_stalled_ms(&s->streams);
    const int64_t patience = link->timeout_ms ? link->timeout_ms : LATER_PATIENCE_MS;
    if (streamless == 0 && stalled < LEAST_STALL_LIMIT_MS) {
        s->has_warned = false;
        return;
    }
    const int64_t waited = (streamless ? streamless : stalled) - conn_allowance_ms(link->up);
    if (waited <= patience && (s->has_warned || waited <= FIRST_WARNING_MS))
        return;
    spw_error why;
    if (streamless)
        error_set(&why, SPW_UNREACHABLE,
                  "the first connection works, but no further one has opened for %d s (%s): "
                  "a firewall or a proxy may allow only one",
                  (int)(streamless / 1000),
                  s->last_trouble.status ? s->last_trouble.message : "no answer");
    else
        error_set(&why, SPW_UNREACHABLE,
                  "the connections are open, but no data has come for %d s: the link may drop "
                  "large packets, or the hub's disk may hang",
                  (int)(stalled / 1000));
    if (waited > patience)
        link_fail_at_hub(link, &why, "cannot exchange weights with the hub");
    else
        log_line(link->log, "%s", why.message);
    s->has_warned = true;
}

static void watch_relay(source *s) {
    parcel *p = s->streams.receiving.parcel;
    if (p && p->forged) {
        p->forged = false;
        source_give_up_relay(s, "it sent a piece that is not the hub's");
    } else if (s->streams.last_loss.status != SPW_OK && s->streams.count == 0) {
        source_give_up_relay(s, s->streams.last_loss.message);
    } else if (s->streams.receiving.missing && p && p->unhashed) {
        s->streams.receiving.missing = false;
        if (streams_stalled_ms(&s->streams) > SNAPSHOT_MISSING_MS + conn_allowance_ms(s->link->up))
            source_give_up_relay(s, "it could not write a snapshot: see its log");
    } else if (s->streams.receiving.missing) {
        source_set_bypass(s, true);
    } else if (relay_has_stalled(s)) {
        source_give_up_relay(s, "it has stalled");
    }
}

static spw_status dial_streams(source *s, size_t wanted, spw_error *err) {
    hub_link *link = s->link;
    if (source_uses_relay(s) && s->relay_endpoints.count == 0) {
        /* A look-up that has finished may be of a relay that this side has since left. */
        if (!lookup_poll(&s->lookup, link->loop, &s->relay_url, NULL) ||
            !token_equal(&s->lookup.url.token, &s->relay_url.token))
            return SPW_OK;
        s->relay_endpoints = s->lookup.endpoints;
        TRY(error_copy(err, &s->lookup.failure));
    }
    s->dial_at = link->loop->now + REDIAL_MS;
    while (link->up && s->streams.count < wanted) {
        if (!source_uses_relay(s)) {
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
    if (s->assigned && source_uses_relay(s))
        watch_relay(s);
    else if (s->assigned)
        watch_hub_streams(s, offered);
    if (!s->assigned)
        return;
    int64_t now = s->link->loop->now;
    size_t wanted = source_uses_relay(s) ? s->relay_streams : s->hub_streams;
    streams_trim(&s->streams, wanted);
    if (s->streams.count < wanted && now >= s->dial_at) {
        if (s->streams.last_loss.status != SPW_OK)
            s->last_trouble = s->streams.last_loss;
        s->streams.last_loss.status = SPW_OK;
        dial_streams(s, wanted, &s->streams.last_loss);
    }
    streams_tick(&s->streams);
    streams_send(&s->streams, offered);
}
