/* Admits clients by their token, and passes on what they say. */
#include "hub/state.h"

#include <stdlib.h>

#define TOKENS_READ_EVERY_MS 500

peer *peers_find(const hub *h, uint64_t client) {
    for (size_t i = 0; i < h->peer_count; i++)
        if (h->peers[i]->hello.client == client)
            return h->peers[i];
    return NULL;
}

static void free_peer(peer *p) {
    streams_reset(&p->streams);
    parcel_release(&p->delivery.parcel);
    free(p);
}

/* Its control connection is closed already, or about to be. */
static void remove_peer(peer *p) {
    hub *h = p->hub;
    size_t kept = 0;
    for (size_t i = 0; i < h->peer_count; i++)
        if (h->peers[i] != p)
            h->peers[kept++] = h->peers[i];
    h->peer_count = kept;
    h->routes_due_at = 0;
    if (p == h->publisher) {
        h->publisher = NULL;
        intake_on_publisher_gone(h);
    }
    jobs_on_gone(p);
    free_peer(p);
}

void peers_close(hub *h) {
    while (h->peer_count)
        free_peer(h->peers[--h->peer_count]);
}

static int64_t sync_time(const hub *h, int64_t number) {
    const intake *in = &h->intake;
    size_t slot = (size_t)number % TIMED_UPLOADS;
    bool timed = in->timed[slot].began_at && in->timed[slot].number == number;
    return timed ? h->loop.now - in->timed[slot].began_at : -1;
}

static void take_report(peer *p, const msg_report *report) {
    if (report->staged != p->staged)
        p->sync_ms = sync_time(p->hub, report->staged);
    p->active = report->active;
    p->staged = report->staged;
    p->capacity = report->capacity;
    jobs_on_report(p);
}

static spw_status on_message(void *owner, conn *c, const message *m, spw_error *err) {
    (void)c;
    peer *p = owner;
    if (m->type >= MSG_SUBMIT)
        return jobs_on_message(p, m, err);
    if (m->type == MSG_NEED)
        delivery_take_need(p, &m->need);
    else if (m->type == MSG_REPORT)
        take_report(p, &m->report);
    else if (m->type == MSG_RELAY_FAILED)
        routing_avoid(p, m->relay_failed);
    else
        return p->hello.parts > 1 ? parts_on_message(p, m, err) : intake_on_message(p, m, err);
    return SPW_OK;
}

static void on_closed(void *owner, conn *c, const spw_error *why) {
    (void)c;
    peer *p = owner;
    log_line(&p->hub->log, "%s left: %s", p->hello.name, why->message);
    remove_peer(p);
}

static const conn_handler control_handler = {on_message, on_closed};

static void lock_out(conn *c) {
    conn_send(c, &(message){.type = MSG_REPLACED});
    conn_close(c);
}

/* A new publisher takes the run over. One that comes back must still be the newest, unless the
 * folder is a backup from before there was any. */
static bool claim_run(hub *h, conn *c, const msg_hello *greeting) {
    spw_error err;
    if (greeting->client - greeting->part == h->publisher_client)
        return true;
    if (greeting->returning && h->publisher_client) {
        lock_out(c);
        return false;
    }
    /* Or a straggler of a job that has been restarted could take the run back. */
    if (greeting->part) {
        conn_deny(c, SPW_UNREACHABLE, "part 0 of this publisher has not connected");
        return false;
    }
    if (identity_save_publisher(h->folder, greeting->client, &err) != SPW_OK) {
        conn_deny(c, SPW_REFUSED, "%s", err.message);
        return false;
    }
    h->publisher_client = greeting->client;
    for (size_t i = h->peer_count; i-- > 0;) {
        if (peer_publishes(h->peers[i])) {
            lock_out(h->peers[i]->control);
            remove_peer(h->peers[i]);
        }
    }
    parts_on_new_publisher(h);
    return true;
}

static unsigned senders_of(const msg_hello *greeting) {
    if (greeting->purpose == FOR_FOLLOWER)
        return FROM_FOLLOWER;
    return (greeting->parts > 1 ? FROM_PART : FROM_PUBLISHER) | (greeting->part ? 0 : FROM_TRAINER);
}

static void add_peer(hub *h, conn *c, const msg_hello *greeting, role r) {
    /* It may be back before its last connection is known to be dead. */
    peer *p = peers_find(h, greeting->client);
    if (p && p->role != r) {
        conn_deny(c, SPW_DENIED, "another client has that id");
        return;
    }
    if (p) {
        conn_close(p->control);
        remove_peer(p);
    }
    /* The last place is the publisher's. */
    bool publishes = greeting->purpose == FOR_PUBLISHER;
    p = h->peer_count + !publishes < MAX_PEERS ? malloc(sizeof *p) : NULL;
    if (!p) {
        conn_deny(c, SPW_UNREACHABLE, "it serves its limit of %d clients", MAX_PEERS);
        return;
    }
    *p = (peer){.hub = h,
                .number = ++h->peers_ever,
                .control = c,
                .hello = *greeting,
                .role = r,
                .routing.streams = 1,
                .active = HOLDING_NOTHING,
                .staged = SPW_NO_VERSION,
                .sync_ms = -1};
    p->routing.assigned =
        (recipient){.number = p->number,
                    .region = p->hello.region,
                    .offers_relay = greeting->offers_relay,
                    .publisher_parts = publishes ? (uint32_t)max_u64(greeting->parts, 1) : 0,
                    .wanted_streams = greeting->streams};
    streams_open(&p->streams, &h->loop, delivery_find_parcel, p);
    h->peers[h->peer_count++] = p;
    h->publisher = publishes && greeting->part == 0 ? p : h->publisher;
    h->routes_due_at = 0;
    conn_welcome(c, senders_of(greeting), &control_handler, p);
    endpoint from = conn_endpoint(c, false);
    log_line(&h->log, "%s joined from %s as a %s", greeting->name, address_of(&from).host,
             publishes ? "publisher" : "follower");
}

static void add_stream(hub *h, conn *c, const msg_hello *greeting, role r) {
    peer *p = peers_find(h, greeting->client);
    if (p && p->role == r)
        streams_admit(&p->streams, c, p->routing.streams);
    else
        conn_deny(c, SPW_UNREACHABLE, "the stream's client is not connected");
}

static void follow_rotation(hub *h) {
    role_tokens tokens;
    h->tokens_read_at = h->loop.now;
    if (identity_load_tokens(h->folder, &tokens, NULL) != SPW_OK)
        return;
    for (role r = 0; r < ROLE_COUNT; r++) {
        if (token_equal(&tokens.of[r], &h->tokens.of[r]))
            continue;
        log_line(&h->log, "the %s token was rotated", role_name(r));
        for (size_t i = h->peer_count; i-- > 0;) {
            if (h->peers[i]->role == r) {
                conn_deny(h->peers[i]->control, SPW_DENIED, "its token was rotated");
                remove_peer(h->peers[i]);
            }
        }
    }
    h->tokens = tokens;
}

void peers_settle(hub *h) {
    if (h->loop.now - h->tokens_read_at >= TOKENS_READ_EVERY_MS)
        follow_rotation(h);
}

static role role_of(const hub *h, const token *shown) {
    role r = 0;
    while (r < ROLE_COUNT && !token_equal(shown, &h->tokens.of[r]))
        r++;
    return r;
}

void peers_admit(void *owner, conn *c, const msg_hello *greeting) {
    hub *h = owner;
    /* It may be a token that was rotated in a moment ago. */
    if (role_of(h, &greeting->token) == ROLE_COUNT)
        follow_rotation(h);
    role r = role_of(h, &greeting->token);
    if (r == ROLE_COUNT) {
        conn_deny(c, SPW_DENIED, "the token in the URL is wrong, or has been rotated");
    } else if (greeting->purpose == FOR_STREAM) {
        add_stream(h, c, greeting, r);
    } else if (greeting->purpose == FOR_STATUS) {
        conn_welcome(c, 0, NULL, NULL);
        status_send(h, c);
        conn_close_once_read(c);
    } else if (greeting->purpose == FOR_PUBLISHER && r != ROLE_TRAINER) {
        conn_deny(c, SPW_DENIED, "an actor's token cannot publish: use trainer.url");
    } else if (greeting->purpose == FOR_FOLLOWER || claim_run(h, c, greeting)) {
        add_peer(h, c, greeting, r);
    }
}
