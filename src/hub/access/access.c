#include "hub/access/access.h"

#define TOKENS_READ_EVERY_MS 250

/* ---- Peers ----------------------------------------------------------------------------------- */

/* The caller has already closed the peer's control connection. */
static void remove_peer(access_control *a, peer *p) {
    roster_remove(&a->roster, p);
    a->events->on_leave(a->owner, p);
    peer_free(p);
}

void access_disconnect(access_control *a, peer *p, const char *why) {
    conn_deny(p->control, SPW_UNREACHABLE, "%s", why);
    remove_peer(a, p);
}

static spw_status on_message(void *owner, conn *c, const message *m, spw_error *err) {
    (void)c;
    const access_control *a = ((peer *)owner)->owner;
    return a->events->on_message(a->owner, owner, m, err);
}

static void on_closed(void *owner, conn *c, const spw_error *why) {
    (void)c;
    peer *p = owner;
    access_control *a = p->owner;
    log_line(a->log, "%s left: %s", p->hello.name, why->message);
    remove_peer(a, p);
}

static unsigned senders_of(const peer *p) {
    if (!peer_publishes(p))
        return FROM_FOLLOWER;
    return (peer_is_part(p) ? FROM_PART : FROM_PUBLISHER) | (p->hello.part ? 0 : FROM_TRAINER);
}

/* `invited` is NULL for a client that came with its role's token. */
static void add_peer(access_control *a, conn *c, const msg_hello *hello, role r,
                     const invitation *invited) {
    static const conn_handler handler = {on_message, on_closed};
    /* A client may reconnect before the hub notices that its old connection is dead. */
    peer *p = roster_find(&a->roster, hello->client);
    if (p && p->role != r) {
        conn_deny(c, SPW_DENIED, "another client has that id");
        return;
    }
    if (p) {
        conn_close(p->control);
        remove_peer(a, p);
    }
    spw_error why;
    if (capacity_check(&a->capacity, hello, &why) != SPW_OK) {
        conn_deny(c, why.status, "%s", why.message);
        return;
    }
    p = roster_add(&a->roster, a->loop, c, hello, r, a);
    if (!p) {
        conn_deny(c, SPW_UNREACHABLE, "it serves its limit of %d clients", MAX_PEERS);
        return;
    }
    if (invited)
        memcpy(p->invitation, invited->name, sizeof p->invitation);
    const endpoint from = conn_endpoint(c, false);
    if (!peer_publishes(p)) {
        names_make_unique(&a->names, &a->roster, p);
        names_choose_region(p, &from, &a->tokens.of[ROLE_TRAINER]);
    }
    conn_welcome(c, senders_of(p), &handler, p);
    a->events->on_join(a->owner, p);
    log_line(a->log, "%s joined from %s as a %s%s%s", p->hello.name, address_of(&from).host,
             peer_publishes(p) ? "publisher" : "follower", invited ? ", invited as " : "",
             p->invitation);
}

static void add_stream(access_control *a, conn *c, const msg_hello *hello, role r) {
    peer *p = roster_find(&a->roster, hello->client);
    if (p && p->role == r)
        streams_admit(&p->streams, c, p->stream_limit);
    else
        conn_deny(c, SPW_UNREACHABLE, "the stream's client is not connected");
}

/* ---- The publisher --------------------------------------------------------------------------- */

static void lock_out(conn *c) {
    conn_send(c, &(message){.type = MSG_REPLACED});
    conn_close(c);
}

void access_hand_over(access_control *a, uint64_t session) {
    const int rank = roster_rank(&a->roster, session);
    for (size_t i = a->roster.count; i-- > 0;) {
        peer *p = a->roster.peers[i];
        if (!peer_publishes(p) || roster_rank(&a->roster, peer_session(p)) >= rank)
            continue;
        if (p->hello.part == 0)
            log_line(a->log, "%s was locked out: another publisher has taken over", p->hello.name);
        lock_out(p->control);
        remove_peer(a, p);
    }
    succession_promote(&a->succession, session);
}

void access_disconnect_publisher(access_control *a, uint64_t session, const char *why) {
    for (size_t i = a->roster.count; i-- > 0;) {
        peer *p = a->roster.peers[i];
        if (peer_publishes(p) && peer_session(p) == session)
            access_disconnect(a, p, why);
    }
}

/* A new publisher comes in as a contender. One that reconnects after being replaced is locked out,
 * unless the folder records no publisher, as in an early backup. False means "ask again". */
static bool admit_publisher(access_control *a, conn *c, const msg_hello *hello) {
    spw_error why;
    if (roster_rank(&a->roster, hello->client - hello->part) >= 0) {
        add_peer(a, c, hello, ROLE_TRAINER, NULL);
        return true;
    }
    if (a->succession.saving)
        return false;
    if (hello->returning && a->roster.session) {
        lock_out(c);
    } else if (hello->part) {
        /* Only part 0 may enter, or a late part of an old launch could take the run back. */
        conn_deny(c, SPW_UNREACHABLE, "part 0 of this publisher has not connected");
    } else if (succession_enter(&a->succession, hello->client, &why) != SPW_OK) {
        conn_deny(c, SPW_REFUSED, "%s", why.message);
    } else {
        return false;
    }
    return true;
}

/* ---- Tokens ---------------------------------------------------------------------------------- */

static void read_tokens(task *t) {
    access_control *a = CONTAINER_OF(t, access_control, token_read.task);
    a->token_read.succeeded =
        identity_load_tokens(a->folder, &a->token_read.tokens, NULL) == SPW_OK;
    a->token_read.invitations_failure.status = SPW_OK;
    invitations_load(a->folder, &a->token_read.invitations, &a->token_read.invitations_failure);
}

static void shut_out_revoked(access_control *a) {
    for (size_t i = a->roster.count; i-- > 0;) {
        peer *p = a->roster.peers[i];
        if (!p->invitation[0])
            continue;
        const invitation *own = invitations_find_name(&a->invitations, p->invitation);
        if (own && token_equal(&own->token, &p->hello.token))
            continue;
        log_line(a->log, "%s was shut out: the invitation of %s was revoked", p->hello.name,
                 p->invitation);
        a->events->on_revoked(a->owner, p);
        conn_deny(p->control, SPW_DENIED, "its invitation was revoked");
        remove_peer(a, p);
    }
}

static void take_invitations(access_control *a) {
    const spw_error *failure = &a->token_read.invitations_failure;
    if (failure->status != SPW_OK && !a->invitations_unreadable)
        log_line(a->log, "keeping the invitations as they were: %s", failure->message);
    a->invitations_unreadable = failure->status != SPW_OK;
    if (a->invitations_unreadable)
        return;
    invitations_free(&a->invitations);
    a->invitations = a->token_read.invitations;
    shut_out_revoked(a);
}

static void on_tokens_read(task *t) {
    access_control *a = CONTAINER_OF(t, access_control, token_read.task);
    a->token_read.finished++;
    take_invitations(a);
    for (role r = 0; a->token_read.succeeded && r < ROLE_COUNT; r++) {
        if (token_equal(&a->token_read.tokens.of[r], &a->tokens.of[r]))
            continue;
        a->tokens.of[r] = a->token_read.tokens.of[r];
        log_line(a->log, "the %s token was rotated", role_name(r));
        for (size_t i = a->roster.count; i-- > 0;) {
            if (a->roster.peers[i]->role == r && !a->roster.peers[i]->invitation[0]) {
                conn_deny(a->roster.peers[i]->control, SPW_DENIED, "its token was rotated");
                remove_peer(a, a->roster.peers[i]);
            }
        }
    }
}

/* The token may be brand new, so it is denied only after the tokens' file is read again. */
static bool deny_token(access_control *a, stranger *s) {
    if (!s->owner_data) {
        s->owner_data = a->token_read.started + 1;
        a->token_read.due_at = 0;
    }
    if (a->token_read.finished < s->owner_data)
        return false;
    conn_deny(s->conn, SPW_DENIED, "the token in the URL is wrong, or has been rotated or revoked");
    return true;
}

/* An invited client is known by a hash of its token and its id, so it can never be taken for a
 * client with another token. Nothing needs storing for that to outlast a restart. */
static uint64_t invited_id(const msg_hello *hello) {
    const struct {
        token token;
        uint64_t client;
    } given = {hello->token, hello->client};
    const sha256 hash = sha256_of((slice){(const uint8_t *)&given, sizeof given});
    return element_load(hash.bytes, 0, sizeof(uint64_t));
}

static bool admit(void *owner, stranger *s) {
    access_control *a = owner;
    msg_hello hello = s->hello;
    const invitation *invited = invitations_find_token(&a->invitations, &hello.token);
    role r = invited ? ROLE_ACTOR : 0;
    while (!invited && r < ROLE_COUNT && !token_equal(&hello.token, &a->tokens.of[r]))
        r++;
    if (r == ROLE_COUNT)
        return deny_token(a, s);
    if (invited)
        hello.client = invited_id(&hello);
    if (hello.purpose == FOR_STREAM) {
        add_stream(a, s->conn, &hello, r);
    } else if (hello.purpose == FOR_FOLLOWER) {
        add_peer(a, s->conn, &hello, r, invited);
    } else if (hello.purpose == FOR_STATUS) {
        conn_welcome(s->conn, 0, NULL, NULL);
        a->events->on_status_request(a->owner, s->conn, r == ROLE_TRAINER);
        conn_close_once_read(s->conn);
    } else if (r != ROLE_TRAINER) {
        conn_deny(s->conn, SPW_DENIED, "an actor's token cannot publish: use trainer.url");
    } else {
        return admit_publisher(a, s->conn, &hello);
    }
    return true;
}

/* ---- The whole ------------------------------------------------------------------------------- */

spw_status access_open(access_control *a, const address *at, spw_error *err) {
    a->capacity = (hub_capacity){.log = a->log, .roster = &a->roster, .listener = &a->listener};
    TRY(capacity_open(&a->capacity, err));
    TRY(identity_create(a->folder, err));
    TRY(identity_load_tokens(a->folder, &a->tokens, err));
    TRY(invitations_load(a->folder, &a->invitations, err));
    a->succession =
        (succession){.loop = a->loop, .log = a->log, .folder = a->folder, .roster = &a->roster};
    TRY(succession_open(&a->succession, err));
    buffer pem = {0};
    spw_status status = identity_load_certificate(a->folder, &pem, err);
    if (status == SPW_OK)
        status = listener_open(&a->listener, a->loop, at, buffer_slice(&pem), admit, a, err);
    if (status == SPW_FORMAT)
        error_prefix(err, "%s/" IDENTITY_FILE, a->folder);
    buffer_free(&pem);
    return status;
}

void access_tick(access_control *a) {
    struct token_read *read = &a->token_read;
    capacity_tick(&a->capacity);
    listener_tick(&a->listener);
    if (read->started > read->finished || a->loop->now < read->due_at)
        return;
    read->started++;
    read->due_at = a->loop->now + TOKENS_READ_EVERY_MS;
    read->task = (task){.run = read_tokens, .done = on_tokens_read};
    loop_submit(a->loop, WORKER_LOOKUPS, &read->task);
}

void access_close(access_control *a) {
    while (a->roster.count)
        peer_free(a->roster.peers[--a->roster.count]);
    invitations_free(&a->invitations);
    listener_close(&a->listener);
}
