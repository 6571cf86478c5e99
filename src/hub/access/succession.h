/* Keeps the roster's list of publishers, and its copy on disk, so that a publisher that was
 * replaced stays out after a restart. All calls but the first need the loop's lock. */
#pragma once

#include "base/log.h"
#include "hub/access/roster.h"

typedef struct {
    /* The owner sets these. */
    loop *loop;
    const logger *log;
    const char *folder;
    roster *roster;

    /* While `saving` is set, the fields from `task` on belong to the worker. */
    bool saving;
    uint64_t newcomer; /* the session that the last save was to add, or zero */
    task task;
    session_list written;
    spw_error failure;
} succession;

spw_status succession_open(succession *s, spw_error *err);

/* Asks for a new publisher to join the list, which it does once that is on disk. Repeat the call
 * until then, or until it fails. The first publisher of a run has the run at once. */
spw_status succession_enter(succession *s, uint64_t session, spw_error *err);
/* Gives the run to a contender, and strikes off every publisher that came before it. */
void succession_promote(succession *s, uint64_t session);
