/* Names the actors that are at fault: in the hub's log, in the trainer's and their own, and for the
 * status. All calls need the loop's lock. */
#pragma once

#include "base/log.h"
#include "hub/access/roster.h"
#include "ledger/ledger.h"

#include <jansson.h>

typedef struct {
    const roster *roster;
    const logger *log;
    struct actor_faults {
        char last[MAX_FAILURE_TEXT + 1]; /* what was last wrong with it */
        bool hoarded;                    /* which is why it was last suspended */
        bool told_failing;
        uint64_t task_told_in; /* the epoch in which it was told that its task is another */
    } of_peer[MAX_PEERS];
    bool has_mixed_tasks;
    uint64_t reviewed_epoch;
    bool fleet_has_changed;
} fault_log;

void faults_open(fault_log *f, const roster *r, const logger *log);
void faults_on_join_or_leave(fault_log *f, const peer *actor);
/* Records what was wrong. For a refusal, call it before the ledger hears of that. */
void faults_note(fault_log *f, const peer *actor, const char *what);
/* Call it after the ledger has heard of a failed attempt. */
void faults_on_failure(fault_log *f, const peer *actor, const char *what, const ledger *l);
void faults_on_suspension(fault_log *f, const peer *actor, ledger_cause cause);
/* Call at each turn of the loop. */
void faults_review_tasks(fault_log *f, const ledger *l);

/* Null, or an object with a `reason` and a sentence, `why`. */
json_t *faults_describe(const fault_log *f, const peer *actor, const ledger *l);
