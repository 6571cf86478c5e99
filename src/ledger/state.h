/* The ledger's insides, shared by the files of this folder. */
#pragma once

#include "ledger/ledger.h"
#include "ledger/map.h"
#include "ledger/timers.h"

#define RECENT_DURATIONS 64
#define MEDIANS_PER_LEASE 3
#define REPLAN_MS 500

typedef struct job job;
typedef struct batch batch;
typedef struct actor actor;

typedef struct {
    job *first, *last;
    uint32_t count;
} job_list;

/* Sums over results. */
typedef struct {
    double results, tokens;
    double job_ms;    /* the jobs' durations added up, though they overlap in time */
    double engine_ms; /* the same, with each moment divided among the jobs that were running */
    double busy_ms;   /* time with at least one job running, also for jobs that have not ended */
} history;

struct job {
    timer expiry; /* first, so that a timer leads back to its job */
    ledger_job_row row;
    batch *batch;
    job *previous, *next; /* links in its batch's queue, or in a list of its holder or assignee */
    actor *holder, *assignee;
    bool started;
    bool claimed;      /* temporary: its holder listed this lease when it joined */
    bool recalled;     /* its holder has been asked to hand it to `taker` */
    uint8_t moves;     /* how often it has left an actor before it started */
    uint8_t takebacks; /* how often it has been taken from a hoarder */
    uint64_t taker;
    uint64_t conversation; /* or 0 */
    int64_t granted_at, started_at;
    double engine_ms_at_start; /* its holder's `engine_ms` */
    uint64_t tokens;
};

struct batch {
    ledger_batch_row row;
    job **jobs;
    size_t count, capacity;
    uint32_t in_state[LEDGER_JOB_STATE_COUNT];
    job_list queue; /* jobs that have failed come first */
    history ended;
    bool is_single; /* each job is wanted as soon as it ends; the trainer says so again after a
                       restart */
    bool was_split; /* a baseline policy has already divided it among the actors */
};

/* What trust.c knows of an actor. */
typedef struct {
    bool is_proven;    /* it has had a result accepted, since its last offence */
    bool is_suspected; /* it has offended, and the trainer has not taken a later result */
    uint32_t offences;
    uint64_t first_new_lease; /* of those granted after its last offence */
    uint64_t trial_lease;     /* of the result that will clear it, or 0 */
    int64_t offended_at, next_trial_at;
    int64_t productive_at; /* when a result of its own last came, or was on its way */
} standing;

struct actor {
    uint64_t id;
    ledger_report report;
    int64_t behind_until; /* it lacks the version that jobs wait for, and is relied on until then;
                             or 0 */
    char task[LEDGER_MAX_TASK + 1];
    bool runs_the_task; /* of the present trainer */
    bool connected, draining;
    bool silent;              /* one of its leases expired, and it has sent nothing since */
    uint32_t strikes;         /* failed attempts since its last accepted result */
    int64_t resting_until;    /* no grants before this */
    int64_t awaits_job_until; /* a job has been recalled for it */
    int64_t round_trip_ms;
    standing standing;
    int64_t staged_at;
    int64_t activation_ms; /* how long its engine last took to load a version */
    job_list queued, running;
    job_list assigned; /* waiting jobs that a baseline keeps for it */
    uint64_t verdicts[LEDGER_VERDICT_COUNT];

    history past;        /* older results are weighted down exponentially */
    history recent;      /* results not yet merged into `past` */
    uint32_t exclusions; /* batches that the paper's policy left it out of since `past` changed */
    int64_t measured_at; /* when a job last started or ended */
    double engine_ms; /* the share of the engine that one job would have had, had it always run */
    double started_at_sum; /* of the running jobs */
    uint32_t running_at_last_start;
    double most_running; /* lately */
};

typedef struct {
    double duration_ms; /* of a job, from start to end */
    double interval_ms; /* of the engine, for each job */
} pace;

/* A prediction that the actor would finish n more jobs `base_ms + n * job_ms` from now. */
typedef struct {
    actor *actor;
    double base_ms, job_ms;
    double
        first_ms; /* if its jobs take clearly longer than the fleet's, none ends sooner; else 0 */
} forecast;

/* The sums of a line's fit. */
typedef struct {
    double count, x, y, xx, xy, yy;
} crowding;

typedef struct {
    id_map homes; /* by conversation, into `ring`, which ages them out */
    struct home *ring;
    uint64_t count;
} conversations;

/* Older versions' times are weighted down. */
typedef struct {
    double part_ms, whole_ms;
} recent_share;

typedef struct {
    bool has_begun;
    int64_t noted_at;
    double engines[LEDGER_USE_COUNT];   /* since then */
    double engine_ms[LEDGER_USE_COUNT]; /* until then */
    bool jobs_wait;
    recent_share draining, queue_empty;
} usage;

typedef struct {
    ledger_weights weights;
    uint64_t bytes_so_far; /* of its delta and all before it */
    int64_t committed_at;
} version_record;

struct ledger {
    int64_t now;
    bool out_of_memory;
    ledger_run_row run;
    uint64_t next_lease;

    uint64_t head, delta_bytes;
    version_record versions[LEDGER_KEPT_VERSIONS];

    batch *batches[LEDGER_MAX_BATCHES]; /* by number */
    size_t batch_count, job_count;
    uint64_t payload_bytes;

    actor *actors[LEDGER_MAX_ACTORS]; /* in order of arrival */
    size_t actor_count;
    id_map actors_by_id;
    /* As of the last scheduling pass. */
    size_t able_actors;
    bool has_trusted_actor;

    id_map jobs_by_lease; /* leased and done */
    timer_queue expiries;
    id_map repeats; /* accepted leases of released batches, which `repeat_ring` ages out */
    uint64_t *repeat_ring;
    size_t repeat_count, repeat_capacity;

    uint32_t durations[RECENT_DURATIONS];
    uint64_t duration_count;
    int64_t median_ms; /* 0 until known */

    double job_tokens; /* the recent mean */
    crowding crowding;
    conversations conversations;
    usage usage;

    int64_t scheduled_at, schedule_due;
    forecast forecasts[LEDGER_MAX_ACTORS]; /* scratch */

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
    return a->connected && !a->draining && a->runs_the_task && a->report.capacity &&
           a->report.active.version != LEDGER_NO_VERSION;
}

static inline bool actor_has(const actor *a, uint64_t version) {
    return a->report.active.version != LEDGER_NO_VERSION && a->report.active.version >= version;
}

/* The actor's newest version, active or staged. It must have an active version. */
static inline uint64_t actor_newest(const actor *a) {
    uint64_t staged = a->report.staged;
    return max_u64(a->report.active.version, staged == LEDGER_NO_VERSION ? 0 : staged);
}

/* Tokens a millisecond while it has work, or 0 until measured. */
static inline double actor_rate(const actor *a) {
    return a->past.busy_ms > 0 ? a->past.tokens / a->past.busy_ms : 0;
}

/* If no actor is trusted, the fault is more likely the jobs' or the trainer's, and all go on. */
static inline bool actor_is_suspended(const ledger *l, const actor *a) {
    return a->standing.is_suspected && l->has_trusted_actor;
}

static inline bool actor_has_faults(const actor *a) {
    return a->strikes || a->standing.is_suspected;
}

/* An actor that keeps failing gets one job at a time. */
static inline uint32_t actor_slots(const ledger *l, const actor *a) {
    return a->strikes > 1 || actor_is_suspended(l, a) ? 1 : a->report.capacity;
}

/* Grants beyond the actor's slots, so that its engine need not wait a round trip for a job. */
static inline uint32_t actor_spare_grants(const actor *a) {
    return actor_has_faults(a) ? 0 : 1 + a->report.capacity / 8;
}

static inline bool batch_may_run(const ledger *l, const batch *b) {
    return l->head != LEDGER_NO_VERSION && b->row.min_version <= l->head;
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
spw_status batches_refuse(ledger *l, const ledger_event *event, spw_error *err);
spw_status batches_forget_job(ledger *l, const ledger_event *event, spw_error *err);
void batches_free(ledger *l);
ledger_options options_with_defaults(ledger_options options);

/* actors.c: actors joining, reporting and leaving */
spw_status actor_find_or_add(ledger *l, uint64_t id, actor **out, spw_error *err);
spw_status actor_join(ledger *l, const ledger_event *event, spw_error *err);
spw_status actor_report(ledger *l, actor *a, const ledger_event *event, spw_error *err);
void actor_match_task(const ledger *l, actor *a);
void actor_drain(ledger *l, actor *a);
void actor_disconnect(ledger *l, actor *a);
void actor_leave(ledger *l, actor *a);
void actors_forget_absent(ledger *l);

/* leases.c: from a grant to its end */
int64_t lease_length(const ledger *l);
/* What an actor's link adds to each wait for it. */
int64_t lease_link_allowance(const actor *a);
job *lease_find(const ledger *l, const actor *a, uint64_t lease);
void lease_attach(ledger *l, job *j, actor *a, int64_t until);
void lease_grant(ledger *l, job *j, actor *a);
void lease_start(ledger *l, job *j);
void lease_renew(ledger *l, job *j);
void leases_renew_all(ledger *l, actor *a);
void lease_progress(ledger *l, actor *a, const ledger_event *event);
ledger_verdict lease_judge_result(ledger *l, actor *a, const ledger_event *event);
/* Takes back the job's accepted result, as a failed attempt. */
void lease_refuse_result(ledger *l, job *j);
/* lease_lose() requeues the job or drops it. lease_revoke() also tells the holder. */
void lease_lose(ledger *l, job *j, ledger_cause cause);
void lease_revoke(ledger *l, job *j, ledger_cause cause);
void lease_revoke_unknown(ledger *l, const actor *a, uint64_t lease);
void leases_expire(ledger *l);
/* For a job that the trainer has released. If it was waiting, it is then in its batch's queue. */
void lease_forget(ledger *l, job *j);

/* moves.c: jobs that have not started go to actors that would finish them sooner */
void moves_recall_late_jobs(ledger *l, pace fleet);
void moves_take_back(ledger *l, actor *a, uint64_t lease);

/* trust.c: actors whose results the trainer refuses, or that end no jobs */
void trust_note_grant(const ledger *l, actor *a);
void trust_note_accepted(const ledger *l, actor *a, uint64_t lease);
/* These two are for a job that is done, and whose actor may have gone. */
void trust_note_refused(ledger *l, const ledger_job_row *done);
void trust_note_released(const ledger *l, const ledger_job_row *done);
/* Call at the start of each scheduling pass. */
void trust_review(ledger *l);
bool trust_allows_grant(const ledger *l, const actor *a);
/* How many more of the batch's jobs it may hold: until it has ended a job, only an equal share. */
int64_t trust_room(const ledger *l, const actor *a, const batch *b);
int64_t trust_unproductive_ms(const ledger *l, const actor *a);

/* estimates.c: speeds and durations, estimated from past results */
/* Call before the number of jobs that the actor runs changes. */
void estimate_advance(const ledger *l, actor *a);
void estimate_result(ledger *l, const job *j, uint64_t tokens);

/* The longest of the recent jobs' durations, or 0 if none has ended. */
int64_t estimate_longest_ms(const ledger *l);
/* When it could begin to load its staged version, if it runs no job that holds that up. */
int64_t estimate_activation_start(const ledger *l, const actor *a);
/* All zeros until measured. */
pace estimate_fleet(const ledger *l);
forecast estimate_forecast(const ledger *l, actor *a, uint64_t min_version, pace fleet);
/* True if the actor has been idle for so long that its measured speed may be out of date. */
bool estimate_is_stale(const ledger *l, const actor *a);

/* crowding.c: whether more jobs on an engine slow each other down */
void crowding_note_batch(crowding *c, const history *jobs);
/* From 0 if they are not known to, to 1 on full engines. */
double crowding_level(const crowding *c);

/* conversations.c: turns return to the actor that has their prefix */
void conversations_note_grant(ledger *l, const job *j);
void conversations_send_home(ledger *l, batch *b, pace fleet);
void conversations_free(conversations *c);

/* usage.c: the share of the engines' capacity that is in use */
void usage_note_version(ledger *l);
/* Call at the end of each scheduling pass. */
void usage_review(ledger *l);
/* Of the engines' recent capacity, and of the recent time. */
double usage_draining_share(const ledger *l);
double usage_queue_empty_share(const ledger *l);
void usage_so_far(const ledger *l, double engine_ms[LEDGER_USE_COUNT]);

/* schedule.c: when jobs are handed out */
void schedule_soon(ledger *l);
void schedule_by(ledger *l, int64_t at);
void schedule_if_due(ledger *l);
bool schedule_counts_on(const ledger *l, const actor *a);

/* policy.c and baselines.c: which actor gets each job */
void policy_schedule(ledger *l);
void baselines_schedule(ledger *l);
/* Puts a job that was kept for an actor back in its batch's queue. */
void baselines_unassign(actor *a, job *j);
