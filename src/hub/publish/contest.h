/* Decides when a contender takes the run over: once a version of its own is committed, or once it
 * submits jobs that wait for no such version. Until then the run's publisher goes on.
 *
 * A version must follow the newest, so a contender could never get one in beside a busy publisher.
 * It therefore gets a turn, during which earlier publishers begin no upload. All calls need the
 * loop's lock. */
#pragma once

#include "hub/publish/upload.h"

/* What is kept about one publisher of the roster's list. All zeros is a free entry. */
typedef struct {
    uint64_t session;
    msg_give_up given_up; /* a sharded publisher's last failed round, or round 0 */

    /* The rest is for contenders. */
    int64_t turn_until;
    int64_t next_turn_at; /* before this, only an offer earns it a turn */
    uint32_t unused_turns;
    bool is_blocked; /* by an earlier publisher's upload */
    uint64_t needs;
    bool has_offered, has_committed;
    bool offer_waits; /* and would be refused if the upload under way were committed */
    int64_t offered_parent;
    int64_t submitted_at;   /* zero if it has no jobs */
    bool has_runnable_jobs; /* when they came, they waited for no version of its own */
    buffer job_messages;
    uint64_t told_actors;
} entrant;

typedef struct {
    /* The owner sets these. */
    const roster *roster;
    const storage *storage;
    const incoming_upload *upload;

    entrant entrants[MAX_SESSIONS];
    bool upload_announced;
} contest;

/* The session must be on the roster's list. */
entrant *contest_entrant(contest *c, uint64_t session);

void contest_on_join(const contest *c, const peer *p);
void contest_on_leave(contest *c, const peer *p);
/* Sees every message from a contender, before the part that it is for. */
void contest_on_message(contest *c, const peer *p, const message *m);
/* Keeps a contender's message about jobs until it has the run. */
spw_status contest_keep(contest *c, const peer *p, const message *m, spw_error *err);
void contest_on_upload_end(contest *c, bool committed);
/* A trainer may wait for actors before it submits. */
void contest_tell_fleet(contest *c, uint64_t able_actors);
void contest_tick(contest *c);

bool contest_allows_upload(const contest *c, uint64_t session);
/* Whether the upload under way must give way to a contender. */
bool contest_is_blocked(const contest *c);
/* The session of a contender that is to take the run over now, or zero. */
uint64_t contest_winner(const contest *c);

typedef spw_status (*message_taker)(void *owner, peer *p, const message *m, spw_error *err);

/* Passes on the messages that were kept for the publisher that has just taken the run over. */
spw_status contest_replay(contest *c, message_taker take, void *owner, spw_error *err);
void contest_close(contest *c);
