/* Has the ledger's file checked in the background, and starts the jobs again when a damaged file
 * has been set aside. The trainer holds every open job, and submits it again when it reconnects. */
#pragma once

#include "hub/access/access.h"
#include "hub/jobs/jobs.h"

typedef struct {
    job_service *jobs;
    access_control *access;
    damage_log *damage;
    int64_t check_at;
    int64_t last_loss_at;
    unsigned losses_in_a_row;
} ledger_watch;

/* For after jobs_open(), and before the loop starts. */
spw_status ledger_watch_open(ledger_watch *w, job_service *jobs, access_control *access,
                             damage_log *damage, spw_error *err);
/* Needs the loop's lock, and must come before jobs_tick() in a turn. */
void ledger_watch_tick(ledger_watch *w);
