#include "client/link.h"

#include "base/file.h"

#include <stdlib.h>
#include <unistd.h>

#define URL_FILE_PATIENCE_MS 2000
#define FIRST_PATIENCE_MS 10000
#define LEAST_BACKOFF_MS 50
#define MOST_BACKOFF_MS 3000

/* A hub that was started a moment ago has yet to write its URLs. */
static void await_url_file(const char *given) {
    int64_t deadline = clock_ms() + URL_FILE_PATIENCE_MS;
    while (given[0] == '@' && !path_exists(given + 1) && clock_ms() < deadline)
        usleep(LOOP_TICK_MS * 1000);
}

spw_status link_open(hub_link *l, const char *hub, spw_error *err) {
    hub = hub ? hub : getenv("SPARROW_HUB");
    if (!hub || !*hub)
        return FAIL(err, SPW_INVALID,
                    "no hub is named: give its URL, or @FILE, or set SPARROW_HUB to either");
    l->given = strdup(hub);
    if (!l->given)
        return FAIL_MEMORY(err);
    await_url_file(hub);
    l->down_since = clock_ms();
    l->backoff_ms = LEAST_BACKOFF_MS;
    error_set(&l->last_trouble, SPW_UNREACHABLE, "no answer");
    TRY(url_load(hub, &l->url, err));
    return random_fill(&l->hello.client, sizeof l->hello.client, err);
}

void link_close(hub_link *l) {
    free(l->given);
    l->given = NULL;
}

static void hang_up(hub_link *l) {
    bool was_up = l->up != NULL;
    l->dialled = l->up = NULL;
    if (!was_up)
        return;
    l->down_since = clock_ms();
    l->handler->on_down(l->owner);
}

void link_fail(hub_link *l, const spw_error *why) {
    if (l->failure.status == SPW_OK)
        l->failure = *why;
    conn_close(l->dialled);
    hang_up(l);
}

void link_fail_at_hub(hub_link *l, const spw_error *why, const char *what) {
    spw_error failure = *why;
    error_prefix(&failure, "%s at %s", what, address_format(&l->url.address).text);
    link_fail(l, &failure);
}

static void retry_later(hub_link *l, const spw_error *why) {
    /* A denial is retried only if the URL is in a file, which may soon get a new token. */
    bool may_change = l->hello.returning && l->given[0] == '@';
    if (why->status == SPW_REFUSED || (why->status == SPW_DENIED && !may_change)) {
        link_fail_at_hub(l, why, "refused by the hub");
        return;
    }
    if (l->up)
        log_line(l->log, "lost the hub (%s); reconnecting", why->message);
    bool more_endpoints = !l->up && l->attempt + 1 < l->endpoints.count;
    hang_up(l);
    l->last_trouble = *why;
    l->attempt = more_endpoints ? l->attempt + 1 : 0;
    if (more_endpoints)
        return;
    l->endpoints.count = 0;
    /* Jitter spreads out a fleet that lost the hub at the same moment. */
    l->retry_at = l->loop->now + l->backoff_ms / 2 +
                  (int64_t)((l->hello.client ^ (uint64_t)l->loop->now) % (uint64_t)l->backoff_ms);
    l->backoff_ms = (int64_t)min_u64(2 * (uint64_t)l->backoff_ms, MOST_BACKOFF_MS);
}

static spw_status on_message(void *owner, conn *c, const message *m, spw_error *err) {
    hub_link *l = owner;
    if (m->type == MSG_DENY)
        return error_copy(err, &m->deny);
    if (m->type == MSG_REPLACED) {
        error_set(err, SPW_DENIED,
                  "another publisher has taken over the run, or a new hub has resumed it from "
                  "before this one began");
        link_fail_at_hub(l, err, "locked out of the hub");
        return SPW_OK;
    }
    if (l->up)
        return l->handler->on_message(l->owner, m, err);
    if (m->type != MSG_WELCOME)
        return message_unexpected(m->type, err);
    if (l->hello.returning)
        log_line(l->log, "reconnected to the hub at %s", address_format(&l->url.address).text);
    l->up = c;
    l->hello.returning = true;
    l->handler->on_up(l->owner);
    return SPW_OK;
}

static void on_closed(void *owner, conn *c, const spw_error *why) {
    (void)c;
    hub_link *l = owner;
    /* The backoff is reset only after a connection that lasted. */
    if (l->up && l->loop->now - l->retry_at > 2 * MOST_BACKOFF_MS)
        l->backoff_ms = LEAST_BACKOFF_MS;
    retry_later(l, why);
}

static const conn_handler control_handler = {on_message, on_closed};

static spw_status dial(hub_link *l, spw_error *err) {
    if (l->endpoints.count == 0) {
        if (!lookup_poll(&l->lookup, l->loop, &l->url, l->given))
            return SPW_OK;
        l->url = l->lookup.url;
        l->endpoints = l->lookup.endpoints;
        TRY(error_copy(err, &l->lookup.failure));
    }
    TRY(conn_dial(l->loop, l->tls, &l->endpoints.items[l->attempt], &l->url.fingerprint,
                  &control_handler, l, &l->dialled, err));
    msg_hello h = l->hello;
    h.token = l->url.token;
    /* A relay on a wildcard address advertises the local address of its connection to the hub. */
    if ((h.offers_relay || h.auto_region) && address_is_wildcard(&h.relay.address)) {
        endpoint local = conn_endpoint(l->dialled, true);
        h.relay.address = address_of(&local);
        h.relay.address.port = l->hello.relay.address.port;
    }
    conn_greet(l->dialled, &h);
    return SPW_OK;
}

void link_tick(hub_link *l) {
    if (l->up || l->failure.status != SPW_OK)
        return;
    const int64_t patience = l->timeout_ms        ? l->timeout_ms
                             : l->hello.returning ? LATER_PATIENCE_MS
                                                  : FIRST_PATIENCE_MS;
    /* A hub that has begun to answer gets the round trips that a handshake takes. */
    const int64_t allowance = conn_allowance_ms(l->dialled);
    spw_error err;
    if (l->loop->now - l->down_since > patience + allowance) {
        error_set(&err, l->last_trouble.status == SPW_DENIED ? SPW_DENIED : SPW_UNREACHABLE,
                  "%s (tried for %g seconds)", l->last_trouble.message, (double)patience / 1000);
        link_fail_at_hub(l, &err, "cannot reach the hub");
    } else if (!l->dialled && l->loop->now >= l->retry_at && dial(l, &err) != SPW_OK) {
        retry_later(l, &err);
    }
}
