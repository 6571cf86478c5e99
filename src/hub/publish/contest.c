#include "hub/publish/contest.h"

#include <assert.h>

/* A turn lasts this long, and four round trips, after the contender's last sign of work. */
#define TURN_MS 5000
/* A contender may let a few turns pass. After that, each doubles its wait for the next. */
#define FREE_TURNS 2
#define MOST_WAIT_DOUBLINGS 10
/* An upload gives way to a contender once it has stalled for this long. */
#define STALLED_MS 3000
/* The first release may send jobs just before the offer of the version that they wait for. */
#define OFFER_PATIENCE_MS 2000
#define MAX_KEPT_BYTES (MAX_OPEN_JOB_BYTES + 64 * MIB)

static int64_t now_of(const contest *c) {
    return c->storage->loop->now;
}

static void clear(entrant *e) {
    buffer_free(&e->job_messages);
    *e = (entrant){0};
}

static void forget_replaced(contest *c) {
    for (entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++)
        if (e->session && roster_rank(c->roster, e->session) < 0)
            clear(e);
}

static entrant *find(contest *c, uint64_t session) {
    for (entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++)
        if (e->session == session)
            return e;
    return NULL;
}

entrant *contest_entrant(contest *c, uint64_t session) {
    assert(roster_rank(c->roster, session) >= 0);
    entrant *e = find(c, session);
    if (e)
        return e;
    forget_replaced(c);
    e = find(c, 0);
    e->session = session;
    return e;
}

static bool came_after(const contest *c, const entrant *e, uint64_t session) {
    return e->session && roster_rank(c->roster, e->session) > roster_rank(c->roster, session);
}

static bool contends(const contest *c, const entrant *e) {
    return came_after(c, e, c->roster->session);
}

void contest_close(contest *c) {
    for (entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++)
        clear(e);
}

/* ---- Turns ----------------------------------------------------------------------------------- */

static void extend_turn(const contest *c, entrant *e, const peer *p) {
    e->turn_until = now_of(c) + TURN_MS + conn_allowance_ms(p->control);
}

static void tell_outdated(const peer *p) {
    if (peer_has(p, FEATURE_OUTDATED))
        peer_send(p, &(message){.type = MSG_OUTDATED});
}

/* While a publisher was away, another may have made versions, or the hub may have been restored. */
void contest_on_join(const contest *c, const peer *p) {
    if (p->hello.returning && (roster_is_contender(c->roster, p) || peer_publishes(p)))
        tell_outdated(p);
}

/* It repeats its messages about jobs if it returns. */
void contest_on_leave(contest *c, const peer *p) {
    entrant *e = roster_is_contender(c->roster, p) ? find(c, p->hello.client) : NULL;
    if (!e)
        return;
    buffer_free(&e->job_messages);
    e->turn_until = e->submitted_at = 0;
    e->has_runnable_jobs = false;
    e->told_actors = 0;
}

void contest_on_message(contest *c, const peer *p, const message *m) {
    entrant *e = contest_entrant(c, peer_session(p));
    const bool asks = m->type == MSG_NEED || m->type == MSG_GIVE_UP;
    if (m->type == MSG_UPLOAD || (asks && now_of(c) >= e->next_turn_at)) {
        extend_turn(c, e, p);
        e->offer_waits =
            m->type == MSG_UPLOAD && m->upload.parent.version == storage_newest(c->storage);
    }
    e->needs += m->type == MSG_NEED;
    if (m->type == MSG_UPLOAD) {
        /* The hub may have stopped between committing its version and recording the takeover. */
        const catalog_entry *head = catalog_head(&c->storage->catalog);
        e->has_committed |= head && head->upload == m->upload.parcel;
        e->has_offered = true;
        e->unused_turns = 0;
        e->next_turn_at = 0;
        e->offered_parent = m->upload.parent.version;
    } else if (m->type == MSG_SUBMIT) {
        const int64_t not_its_own = e->has_offered ? e->offered_parent : storage_newest(c->storage);
        e->has_runnable_jobs |= (int64_t)m->submit.min_version <= not_its_own;
        e->submitted_at = now_of(c);
    }
}

void contest_on_upload_end(contest *c, bool committed) {
    const roster *r = c->roster;
    entrant *sender = find(c, c->upload->session);
    if (sender)
        sender->turn_until = 0;
    c->upload_announced = false;
    for (size_t i = 0; committed && i < r->count; i++)
        if (peer_publishes(r->peers[i]) && peer_session(r->peers[i]) != c->upload->session)
            tell_outdated(r->peers[i]);
}

/* A contender that has been idle then waits for this upload before it begins its own. */
static void announce_upload(contest *c) {
    const roster *r = c->roster;
    const int rank = roster_rank(r, c->upload->session);
    for (size_t i = 0; i < r->count; i++)
        if (peer_publishes(r->peers[i]) && roster_rank(r, peer_session(r->peers[i])) > rank)
            tell_outdated(r->peers[i]);
    c->upload_announced = true;
}

void contest_tick(contest *c) {
    const int64_t now = now_of(c);
    forget_replaced(c);
    if (c->upload->parcel && !c->upload_announced)
        announce_upload(c);
    for (entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++) {
        const peer *p = e->turn_until > now ? roster_find(c->roster, e->session) : NULL;
        e->is_blocked = p && c->upload->parcel && came_after(c, e, c->upload->session);
        /* The run goes on during its first download, which may be a whole model. */
        const bool catching_up = p && e->needs > 1 && now - p->streams.sending.sent_at < STALLED_MS;
        if (e->is_blocked || catching_up) {
            extend_turn(c, e, p);
        } else if (e->turn_until && e->turn_until <= now) {
            e->turn_until = 0;
            if (++e->unused_turns > FREE_TURNS)
                e->next_turn_at =
                    now + ((int64_t)TURN_MS << min_u64(e->unused_turns, MOST_WAIT_DOUBLINGS));
        }
    }
}

bool contest_allows_upload(const contest *c, uint64_t session) {
    for (const entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++)
        if (e->turn_until > now_of(c) && came_after(c, e, session))
            return false;
    return true;
}

bool contest_is_blocked(const contest *c) {
    const incoming_upload *u = c->upload;
    const int64_t now = now_of(c);
    for (const entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++)
        if (e->is_blocked && upload_is_arriving(u) && came_after(c, e, u->session) &&
            (e->offer_waits || now - u->progress_at > STALLED_MS ||
             !roster_has_session(c->roster, u->session)))
            return true;
    return false;
}

/* ---- Taking over ----------------------------------------------------------------------------- */

/* A trainer submits while its first version is on its way, and that version may yet be refused. */
static bool has_jobs_to_run(const contest *c, const entrant *e) {
    return e->has_runnable_jobs ||
           (e->submitted_at && !e->has_offered && now_of(c) - e->submitted_at > OFFER_PATIENCE_MS);
}

uint64_t contest_winner(const contest *c) {
    const incoming_upload *u = c->upload;
    if (u->parcel && u->number == storage_newest(c->storage) &&
        roster_rank(c->roster, u->session) > 0)
        return u->session;
    for (const entrant *e = c->entrants; e < c->entrants + MAX_SESSIONS; e++)
        if (contends(c, e) && (e->has_committed || has_jobs_to_run(c, e)))
            return e->session;
    return 0;
}

/* ---- Jobs ------------------------------------------------------------------------------------ */

spw_status contest_keep(contest *c, const peer *p, const message *m, spw_error *err) {
    buffer *kept = &contest_entrant(c, peer_session(p))->job_messages;
    if (kept->size > MAX_KEPT_BYTES)
        return FAIL(err, SPW_REFUSED, "over %d MiB of its jobs wait for its first version",
                    (int)(MAX_KEPT_BYTES / MIB));
    buffer body = {0};
    message_encode(m, &body);
    buffer_put_u8(kept, (uint8_t)m->type);
    buffer_put_blob(kept, body.data, body.size);
    kept->failed |= body.failed;
    buffer_free(&body);
    return buffer_status(kept, err);
}

spw_status contest_replay(contest *c, message_taker take, void *owner, spw_error *err) {
    buffer *kept = &contest_entrant(c, c->roster->session)->job_messages;
    buffer lists = {0};
    spw_status status = SPW_OK;
    for (reader in = reader_of(buffer_slice(kept)); status == SPW_OK && in.left;) {
        const uint8_t type = read_u8(&in);
        message m;
        status = message_decode(type, read_blob(&in), &m, &lists, err);
        if (status == SPW_OK)
            status = take(owner, c->roster->publisher, &m, err);
    }
    buffer_free(&lists);
    buffer_free(kept);
    return status;
}

void contest_tell_fleet(contest *c, uint64_t able_actors) {
    for (size_t i = 1; i < c->roster->sessions.count; i++) {
        entrant *e = contest_entrant(c, c->roster->sessions.items[i]);
        const peer *p = e->told_actors != able_actors ? roster_find(c->roster, e->session) : NULL;
        if (p && peer_publishes(p)) {
            peer_send(p, &(message){MSG_FLEET, .fleet = able_actors});
            e->told_actors = able_actors;
        }
    }
}
