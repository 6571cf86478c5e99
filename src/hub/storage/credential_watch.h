/* Compares a running hub's credentials and URLs with copies in RAM, and undoes a flipped bit. Other
 * damage is only reported: the file may have been rotated first, and the copy would then bring a
 * revoked token back. */
#pragma once

#include "hub/storage/credentials.h"
#include "net/loop.h"

#define WATCHED_CREDENTIALS 7

typedef enum {
    CREDENTIAL_SOUND,
    CREDENTIAL_MENDED,
    CREDENTIAL_DAMAGED
} credential_state;

typedef struct {
    loop *loop;
    const char *run;
    damage_log *damage;
    int64_t due_at;
    bool reported[WATCHED_CREDENTIALS]; /* as damaged, and not yet as mended */

    /* While `busy` is set, the fields from `task` on belong to a worker. */
    bool busy;
    task task;
    buffer copies[WATCHED_CREDENTIALS];
    credential_state states[WATCHED_CREDENTIALS];
} credential_watch;

/* Takes the first copies. It blocks, and is for before the loop starts. */
void credential_watch_open(credential_watch *w, loop *l, const char *run, damage_log *damage);
/* Needs the loop's lock. */
void credential_watch_tick(credential_watch *w);
void credential_watch_close(credential_watch *w);
