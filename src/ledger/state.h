/* The ledger's insides, shared by the files of this folder. */
#pragma once

#include "ledger/ledger.h"
#include "ledger/map.h"
#include "ledger/timers.h"

#define RECENT_DURATIONS 64

typedef struct job job;
typedef struct batch batch;
typedef struct actor actor;

typedef struct {
    job *first, *last;
    uint32_t count;
} job_list;

struct job {
    timer expiry; /* first, so that a timer leads back to its job */
    ledger_job_row row;
    batch *batch;
    job *previous, *next; /* in its batch's queue, or one of its holder's lists */
    actor *holder;
    bool started;
    bool claimed; /* scratch, while its holder joins */
    int64_t started_at;
    uint64_t tokens;
};

struct batch {
    ledger_batch_row row;
    job **jobs;
    size_t count, capacity;
    uint32_t in_state[LEDGER_JOB_STATE_COUNT];
    job_list queue;
};

struct actor {
    uint64_t id;
    ledger_report report;
    bool connected, draining;
    bool silent;           /* a lease ran out, and nothing has been heard since */
    uint32_t strikes;      /* failed attempts since its last accepted result */
    int64_t resting_until; /* no grants before this */
    job_list queued, running;
    uint64_t verdicts[LEDGER_VERDICT_COUNT];

    double rate; /* tokens a millisecond, or 0 until measured */
    double busy_ms, busy_tokens;
    int64_t measured_at;
};

typedef struct {
    ledger_weights weights;
    uint64_t bytes;
    int64_t committed_at;
} version_record;

struct ledger {
    int64_t now;
    bool out_of_memory;
    ledger_run_row run;
    uint64_t next_lease;

    uint64_t head;
    version_record versions[LEDGER_KEPT_VERSIONS];

    batch *batches[LEDGER_MAX_BATCHES]; /* by number */
    size_t batch_count, job_count;
    uint64_t payload_bytes;

    actor *actors[LEDGER_MAX_ACTORS]; /* in order of arrival */
    size_t actor_count;
    id_map actors_by_id;

    id_map jobs_by_lease; /* leased and done */
    timer_queue expiries;
    id_map repeats; /* accepted leases of released batches, which `repeat_ring` ages out */
    uint64_t *repeat_ring;
    size_t repeat_count, repeat_capacity;

    uint32_t durations[RECENT_DURATIONS];
    uint64_t duration_count;
    int64_t median_ms; /* 0 until known */

    int64_t scheduled_at, schedule_due;

    uint64_t verdicts[LEDGER_VERDICT_COUNT], lost_leases[LEDGER_CAUSE_COUNT];
    uint64_t accepted_tokens, wasted_tokens;

    ledger_action *actions;
    size_t action_count, action_capacity;
};

static inline int64_t earlier(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t later(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline void jobs_insert(job_list *list, job *j, job *before) {
    j->next = before;
    j->previous = before ? before->previous : list->last;
    *(j->previous ? &j->previous->next : &list->first) = j;
    *(before ? &before->previous : &list->last) = j;
    list->count++;
}

static inline void jobs_remove(job_list *list, job *j) {
    *(j->previous ? &j->previous->next : &list->first) = j->next;
    *(j->next ? &j->next->previous : &list->last) = j->previous;
    list->count--;
}

static inline void job_enter(job *j, ledger_job_state state) {
    j->batch->in_state[j->row.state]--;
    j->batch->in_state[state]++;
    j->row.state = state;
}

static inline uint32_t actor_load(const actor *a) {
    return a->queued.count + a->running.count;
}

static inline bool actor_is_able(const actor *a) {
    return a->connected && !a->draining && a->report.capacity &&
           a->report.active.version != LEDGER_NO_VERSION;
}

/* ledger.c */
void ledger_emit(ledger *l, ledger_action action);
void ledger_emit_job(ledger *l, ledger_action_kind kind, const job *j);
const version_record *ledger_version(const ledger *l, uint64_t version);

/* batches.c: the trainer's side */
batch *batch_find(const ledger *l, uint64_t number);
spw_status batches_open_epoch(ledger *l, const ledger_event *event, spw_error *err);
spw_status batches_submit(ledger *l, const ledger_event *event, spw_error *err);
spw_status batches_release(ledger *l, const ledger_event *event, spw_error *err);
void batches_free(ledger *l);
ledger_options options_with_defaults(ledger_options options);

/* actors.c: who is there */
spw_status actor_find_or_add(ledger *l, uint64_t id, actor **out, spw_error *err);
spw_status actor_join(ledger *l, const ledger_event *event, spw_error *err);
spw_status actor_report(ledger *l, actor *a, const ledger_report *report, spw_error *err);
void actor_drain(ledger *l, actor *a);
void actor_disconnect(ledger *l, actor *a);
void actor_leave(ledger *l, actor *a);
void actors_forget_absent(ledger *l);

/* leases.c: from a grant to its end */
int64_t lease_length(const ledger *l);
job *lease_find(const ledger *l, const actor *a, uint64_t lease);
void lease_attach(ledger *l, job *j, actor *a, int64_t until);
void lease_grant(ledger *l, job *j, actor *a);
void lease_start(ledger *l, job *j);
void lease_renew(ledger *l, job *j);
void lease_progress(ledger *l, actor *a, const ledger_event *event);
ledger_verdict lease_settle(ledger *l, actor *a, const ledger_event *event);
/* Puts the job back or drops it. lease_revoke() also tells the holder. */
void lease_lose(ledger *l, job *j, ledger_cause cause);
void lease_revoke(ledger *l, job *j, ledger_cause cause);
void lease_disown(ledger *l, const actor *a, uint64_t lease);
void leases_expire(ledger *l);
/* For a job whose batch is going away. */
void lease_forget(ledger *l, job *j);

/* estimates.c: what the past says about speeds and durations */
/* Call before the number of jobs that the actor runs changes. */
void estimate_advance(const ledger *l, actor *a);
void estimate_result(ledger *l, const job *j, uint64_t tokens);

/* schedule.c: who gets which job */
void schedule_soon(ledger *l);
void schedule_if_due(ledger *l);
