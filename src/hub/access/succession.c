#include "hub/access/succession.h"

#include <assert.h>

spw_status succession_open(succession *s, spw_error *err) {
    TRY(identity_load_publishers(s->folder, &s->roster->sessions, err));
    s->roster->session = s->roster->sessions.items[0];
    return SPW_OK;
}

static void save(task *t) {
    succession *s = CONTAINER_OF(t, succession, task);
    identity_save_publishers(s->folder, &s->written, &s->failure);
}

static void on_saved(task *t);

static void start_saving(succession *s, uint64_t newcomer) {
    s->saving = true;
    s->newcomer = newcomer;
    s->written = s->roster->sessions;
    if (newcomer)
        s->written.items[s->written.count++] = newcomer;
    s->failure.status = SPW_OK;
    s->task = (task){.run = save, .done = on_saved};
    loop_submit(s->loop, WORKER_LOOKUPS, &s->task);
}

static void on_saved(task *t) {
    succession *s = CONTAINER_OF(t, succession, task);
    roster *r = s->roster;
    s->saving = false;
    if (s->newcomer && s->failure.status == SPW_OK) {
        r->sessions.items[r->sessions.count++] = s->newcomer;
        r->session = r->sessions.items[0];
    }
    if (!r->takeover_unsaved)
        return;
    if (s->written.items[0] != r->session) {
        start_saving(s, 0);
        return;
    }
    /* The takeover stands even so, since its version is already committed. */
    if (s->failure.status != SPW_OK)
        log_line(s->log, "the last publisher could return if the hub restarts: %s",
                 s->failure.message);
    r->takeover_unsaved = false;
}

static void strike_off(session_list *list, size_t first, size_t count) {
    list->count -= count;
    memmove(list->items + first, list->items + first + count,
            (list->count - first) * sizeof *list->items);
}

/* Contenders whose versions were refused stay listed, so the oldest that has gone makes room. */
static spw_status make_room(roster *r, spw_error *err) {
    for (size_t i = 1; i < MAX_SESSIONS && r->sessions.count == MAX_SESSIONS; i++)
        if (!roster_has_session(r, r->sessions.items[i]))
            strike_off(&r->sessions, i, 1);
    if (r->sessions.count < MAX_SESSIONS)
        return SPW_OK;
    return FAIL(err, SPW_REFUSED, "%d other publishers are connected and have published nothing",
                MAX_SESSIONS - 1);
}

spw_status succession_enter(succession *s, uint64_t session, spw_error *err) {
    if (!session)
        return FAIL(err, SPW_REFUSED, "a publisher's id cannot be zero");
    if (s->saving)
        return SPW_OK;
    if (s->newcomer == session && s->failure.status != SPW_OK) {
        s->newcomer = 0;
        return error_copy(err, &s->failure);
    }
    TRY(make_room(s->roster, err));
    start_saving(s, session);
    return SPW_OK;
}

void succession_promote(succession *s, uint64_t session) {
    roster *r = s->roster;
    const int rank = roster_rank(r, session);
    assert(rank > 0);
    strike_off(&r->sessions, 0, (size_t)rank);
    peer *first = roster_find(r, session);
    r->session = session;
    r->publisher = first && peer_publishes(first) && first->hello.part == 0 ? first : NULL;
    r->takeover_unsaved = true;
    if (!s->saving)
        start_saving(s, 0);
}
