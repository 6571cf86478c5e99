/* The jobs that an actor holds. It records which versions each job ran on, so no engine can
 * misreport them, and keeps each result until the hub answers. All calls need the loop's lock. */
#pragma once

#include "base/log.h"
#include "net/conn.h"

/* All zeros is an empty list. */
typedef struct {
    struct lease **items; /* in the order granted */
    size_t count, capacity;
    bool joined; /* on the present connection */
    bool draining, drain_told, left;
    bool leave_unconfirmed; /* the hub has yet to confirm that this actor has left */
    int64_t renewed_at;
} lease_list;

void leases_free(lease_list *list);

void leases_on_down(lease_list *list);
spw_status leases_on_message(lease_list *list, const message *m, const logger *log, spw_error *err);
/* Tells the hub what it does not know yet. */
void leases_tick(lease_list *list, const char *task_name, conn *hub, int64_t now);

size_t leases_running(const lease_list *list);
/* False while a job runs that must keep to one version, as each must if the engine `must_drain`. */
bool leases_allow_update(const lease_list *list, bool must_drain);
/* Notes the engine's new weights, or that it has none, in the jobs that are running. */
void leases_note_update(lease_list *list, const holding *active);

/* Starts the first job that these weights may run. NULL if there is none. */
const spw_job *leases_start(lease_list *list, const holding *active);
/* False if the job's lease is gone. */
bool leases_progress(const spw_job *job, uint64_t tokens);
/* A result that comes while the engine is `updating` waits to see how the update ends. If the
 * result cannot be kept, the job has failed. */
spw_status leases_finish(lease_list *list, const spw_job *job, spw_bytes result, bool updating,
                         spw_error *err);
void leases_fail(lease_list *list, const spw_job *job, const char *why);

void leases_drain(lease_list *list);
bool leases_await_verdicts(const lease_list *list);
/* Hands every job back. `hub` may be NULL. */
void leases_leave(lease_list *list, conn *hub);
