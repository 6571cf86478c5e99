/* Jobs, leases and the scheduler, as one state machine with no I/O, clock or randomness.
 *
 * The driver passes in each event with the time, and gets actions back. It makes a step's rows
 * durable, in order, before it sends any message of that step or a later one, replies included.
 * Times are milliseconds on one monotonic clock. One thread at a time may use a ledger.
 *
 * An actor may be granted a few more jobs than its capacity. It starts them in order as it has
 * room, and reports each start at once and progress well within `least_lease_ms`. It activates its
 * staged version when no job is running, or at once if the run activates in flight. It need not
 * decide when to drain: grants stop once its version is too old for the waiting jobs. */
#pragma once

#include "base/bytes.h"

#define LEDGER_MAX_ACTORS 4096
#define LEDGER_MAX_CAPACITY 1024 /* a larger capacity is clamped to this */
#define LEDGER_MAX_BATCHES 256   /* this and the next two count what is not yet released */
#define LEDGER_MAX_JOBS 262144
#define LEDGER_MAX_PAYLOAD_BYTES GIB
#define LEDGER_MAX_TASK 64        /* bytes of a task's name */
#define LEDGER_KEPT_VERSIONS 1024 /* older ones can no longer be verified */
#define LEDGER_KEPT_REPEATS 65536 /* accepted leases remembered after their batch is released */
#define LEDGER_KEPT_CONVERSATIONS 65536

#define LEDGER_LEAST_LEASE_MS 10000 /* by default */
/* Until completion times are known, a lease lasts this many times the shortest lease. */
#define LEDGER_FIRST_LEASE_FACTOR 12

#define LEDGER_NO_VERSION UINT64_MAX
#define LEDGER_NEVER INT64_MAX

typedef struct ledger ledger;

/* ---- Rows: all that must survive a restart. The enums' values are stored and sent. ----------- */

typedef enum {
    LEDGER_POLICY_DEFAULT = 0,
    LEDGER_POLICY_PAPER = 1,      /* shares in proportion to throughput, with decay */
    LEDGER_POLICY_PAPER_CODE = 2, /* each job to the least work in flight per throughput */
    LEDGER_POLICY_EVEN = 3,
    LEDGER_POLICY_COUNT
} ledger_policy;

/* Zero fields mean the default, which each comment gives last. */
typedef struct {
    ledger_policy policy;
    uint32_t max_attempts;   /* failures before a job is dropped; 3 */
    uint32_t first_lease_ms; /* until completion times are known; 2 minutes */
    uint32_t least_lease_ms; /* also how long a disconnected actor keeps its jobs; 10 seconds */
    uint32_t deadline_ms;    /* from a job's start, however it progresses; 1 hour */
    bool in_flight;          /* actors activate without draining, so results may mix versions */
    char task[LEDGER_MAX_TASK + 1]; /* jobs go only to actors that run it; if empty, to any */
} ledger_options;

typedef struct {
    uint64_t epoch; /* 0 until a trainer opens one */
    uint64_t trainer;
    uint64_t next_batch;    /* no new batch has a lower number */
    uint64_t lease_ceiling; /* every lease ever granted is below this */
    ledger_options options;
} ledger_run_row;

typedef struct {
    uint64_t number, min_version;
} ledger_batch_row;

typedef enum {
    LEDGER_JOB_WAITING = 0,
    LEDGER_JOB_LEASED = 1,
    LEDGER_JOB_DONE = 2,
    LEDGER_JOB_DROPPED = 3,
    LEDGER_JOB_STATE_COUNT
} ledger_job_state;

/* Why a lease ended without a result. */
typedef enum {
    LEDGER_CAUSE_NONE = 0,
    /* These count as an attempt, so each can be the reason for a drop. */
    LEDGER_CAUSE_FAILED = 1,
    LEDGER_CAUSE_EXPIRED = 2,
    LEDGER_CAUSE_DEADLINE = 3,
    LEDGER_CAUSE_REFUSED = 4,
    /* These do not. */
    LEDGER_CAUSE_RETURNED = 5,
    LEDGER_CAUSE_MOVED = 6,
    LEDGER_CAUSE_DISCARDED = 7,
    LEDGER_CAUSE_COUNT
} ledger_cause;

typedef struct {
    uint64_t batch;
    uint32_t index, size;
    ledger_job_state state;
    uint32_t attempts;     /* failed attempts so far */
    ledger_cause cause;    /* of the last failed attempt: for a dropped job, the reason */
    uint64_t lease, actor; /* when leased or done; otherwise 0 */
} ledger_job_row;

/* The trainer has released the job, or has its result from an earlier ledger. It runs only if that
 * result is refused. */
static inline bool ledger_is_placeholder(const ledger_job_row *job) {
    return job->state == LEDGER_JOB_DROPPED && job->cause == LEDGER_CAUSE_DISCARDED;
}

/* ---- Events ---------------------------------------------------------------------------------- */

typedef struct {
    uint64_t version;
    spw_digest digest;
} ledger_weights;

typedef struct {
    ledger_weights active; /* verified in the engine itself, or LEDGER_NO_VERSION */
    uint64_t staged;       /* the newest version ready to activate, or LEDGER_NO_VERSION */
    uint64_t bandwidth;    /* bytes a second, or 0 if not measured */
    uint32_t capacity;     /* jobs at once */
} ledger_report;

typedef enum {
    LEDGER_TICK,    /* only time has passed; send it at ledger_deadline() */
    LEDGER_VERSION, /* `weights` is committed, and `bytes` is its delta's size */

    /* From the trainer. Each may be repeated. */
    LEDGER_OPEN,    /* `trainer`, `options`: starts a new epoch, unless it is the same trainer */
    LEDGER_SUBMIT,  /* `epoch`, `batch`, `min_version`, `first_index`, `count` and its arrays */
    LEDGER_RELEASE, /* `epoch`, `batch`: forgets it, finished or not */
    LEDGER_REFUSE,  /* `epoch`, `batch`, `first_index`, `lease`: that accepted result is unusable */
    LEDGER_FORGET,  /* `epoch`, `batch`, `first_index`: that job becomes an empty placeholder */

    /* From `actor`. */
    LEDGER_JOIN,       /* as a report, with `task`, `leases`, `count`: even those with results */
    LEDGER_REPORT,     /* `report`, `round_trip_ms` */
    LEDGER_DRAIN,      /* no more grants until it joins again; it finishes what it has started */
    LEDGER_DISCONNECT, /* it keeps what it has started for a while, in case it joins again */
    LEDGER_LEAVE,      /* its jobs go back at once */
    LEDGER_PROGRESS,   /* `lease`, `tokens` so far (0 if unknown); the first marks the start */
    LEDGER_TRANSFER,   /* a job, or with `is_result` a result, is crossing its link */
    LEDGER_HAND_BACK,  /* `lease`, which was recalled and has not started */
    LEDGER_FAIL,       /* `lease` */
    LEDGER_RESULT      /* `lease`, `tokens`, `used`, `count` */
} ledger_event_kind;

/* Only the fields named by the kind are read, and only during the step. */
typedef struct {
    ledger_event_kind kind;
    ledger_weights weights;
    uint64_t bytes;
    uint64_t trainer; /* chosen per trainer process */
    ledger_options options;
    uint64_t epoch;
    uint64_t batch;       /* new batches have growing numbers, and lower numbers are served first */
    uint64_t min_version; /* its jobs wait for this version, and may use any from it on */
    uint32_t first_index; /* jobs that the batch already has are skipped; a gap is an error */
    uint64_t actor;       /* chosen per engine process */
    ledger_report report;
    uint32_t round_trip_ms; /* 0 if not measured */
    const char *task;       /* may be NULL */
    bool is_result;
    uint64_t lease, tokens;
    const uint32_t *sizes;         /* of the jobs' payloads */
    const bool *answered;          /* may be NULL; a new job marked here is a placeholder */
    const uint64_t *conversations; /* NULL unless the jobs are single; 0 for a job that has none */
    const uint64_t *leases;
    const ledger_weights *used;
    size_t count;
} ledger_event;

/* ---- Actions --------------------------------------------------------------------------------- */

typedef enum {
    /* Rows. */
    LEDGER_SAVE_RUN,     /* `run` */
    LEDGER_ADD_BATCH,    /* `batch` */
    LEDGER_DELETE_BATCH, /* `batch`, with its jobs */
    LEDGER_ADD_JOB,      /* `job`: its payload is number job.index - first_index of the event */
    LEDGER_SAVE_JOB,     /* `job`: if it is now done, the event's result belongs with it */

    /* Messages. The driver may discard those for an actor that is not connected. */
    LEDGER_GRANT,   /* `job` to job.actor under job.lease; `batch` has the least version */
    LEDGER_REVOKE,  /* job.actor is to abandon job.lease, because of `cause` */
    LEDGER_RECALL,  /* job.actor is to hand job.lease back, unless it has started; it may not answer
                     */
    LEDGER_SUSPEND, /* job.actor is suspended: `cause` is REFUSED for a result, MOVED for hoarding
                     */
    LEDGER_FINISHED /* each job that `batch` has so far is done or dropped */
} ledger_action_kind;

typedef struct {
    ledger_action_kind kind;
    ledger_cause cause;
    union {
        ledger_run_row run;
        struct {
            ledger_batch_row batch;
            ledger_job_row job;
        };
    };
} ledger_action;

typedef enum {
    LEDGER_NO_VERDICT = 0, /* the event was not a result */
    LEDGER_ACCEPTED = 1,
    LEDGER_REPEATED = 2, /* accepted before: acknowledge it again */
    /* Refusals. */
    LEDGER_NO_LEASE = 3,        /* it expired, was revoked, or is not this actor's */
    LEDGER_STALE_VERSION = 4,   /* older than the batch allows */
    LEDGER_UNKNOWN_VERSION = 5, /* none named, or one that was not committed */
    LEDGER_WRONG_DIGEST = 6,
    LEDGER_MIXED_VERSIONS = 7,     /* several, in a run that does not activate in flight */
    LEDGER_REFUSED_BY_TRAINER = 8, /* after it was accepted, as which it is counted too */
    LEDGER_VERDICT_COUNT
} ledger_verdict;

typedef struct {
    const ledger_action *actions; /* valid until the next step */
    size_t count;
    ledger_verdict verdict;
} ledger_outcome;

/* ---- Driving --------------------------------------------------------------------------------- */

spw_status ledger_open(ledger **out, spw_error *err);
void ledger_close(ledger *l);

/* Carry out the actions even if the event is declined, since time has passed too.
 *   SPW_INVALID    the event makes no sense, or its actor has not joined
 *   SPW_DENIED     the trainer has been replaced
 *   SPW_REFUSED    a limit above would be passed
 *   SPW_MISMATCH   the actor's active weights are not that version's; it is recorded with none
 *   SPW_NO_MEMORY  there are no actions: close the ledger and restore it from its rows
 * A refused result is SPW_OK with a verdict. Progress under a dead lease is answered by a revoke.
 */
spw_status ledger_step(ledger *l, const ledger_event *event, int64_t now, ledger_outcome *out,
                       spw_error *err);

/* When a tick is due if nothing else happens first, or LEDGER_NEVER. */
int64_t ledger_deadline(const ledger *l);

/* After a restart: open a ledger, restore the run, then batches by number and each one's jobs by
 * index, and step through the newest committed versions before any actor joins. Each lease gets
 * `first_lease_ms` from `now` for its actor to come back. SPW_FORMAT means damaged rows. */
spw_status ledger_restore_run(ledger *l, const ledger_run_row *row, spw_error *err);
spw_status ledger_restore_batch(ledger *l, const ledger_batch_row *row, spw_error *err);
spw_status ledger_restore_job(ledger *l, const ledger_job_row *row, int64_t now, spw_error *err);

/* ---- Views. Counters start from zero with each process. -------------------------------------- */

/* What an engine's capacity is used for, or why it is not. */
typedef enum {
    LEDGER_USE_GENERATING,
    LEDGER_USE_DRAINING,
    LEDGER_USE_NO_JOBS,
    LEDGER_USE_WAITING, /* for its version, or behind jobs that are needed sooner */
    LEDGER_USE_COUNT
} ledger_use;

typedef struct {
    ledger_run_row run; /* with the defaults filled in */
    uint64_t head;      /* the newest version, or LEDGER_NO_VERSION */
    size_t batches, jobs, actors;
    size_t able_actors; /* connected, not draining, with the task, verified weights and capacity */
    uint64_t payload_bytes;
    int64_t lease_ms; /* what a grant or a renewal gets now */
    uint64_t verdicts[LEDGER_VERDICT_COUNT];
    uint64_t lost_leases[LEDGER_CAUSE_COUNT];
    uint64_t accepted_tokens;
    uint64_t wasted_tokens; /* as last reported under leases that were then lost */
} ledger_view;

typedef struct {
    ledger_batch_row row;
    uint32_t jobs, in_state[LEDGER_JOB_STATE_COUNT];
    bool is_single;
} ledger_batch_view;

typedef struct {
    uint64_t id;
    ledger_report report;
    bool connected, draining;
    bool resting;     /* it gets no jobs for now, as its last ones failed or ran out */
    const char *task; /* valid until the next step */
    bool runs_the_task;
    bool is_failing; /* its last two attempts, or more, have failed */
    bool suspended;  /* it gets one job now and then, until the trainer has taken a result */
    uint32_t leases, started;
    double tokens_per_second; /* 0 until measured */
    uint64_t verdicts[LEDGER_VERDICT_COUNT];
} ledger_actor_view;

/* ledger_describe() visits every actor. ledger_run() takes constant time. */
ledger_view ledger_describe(const ledger *l);
const ledger_run_row *ledger_run(const ledger *l);
/* An estimate, summed over the actors, as of the last step. It takes constant time. */
void ledger_usage(const ledger *l, double engine_ms[LEDGER_USE_COUNT]);

/* Each is false if there is no such thing. Positions count from 0, and hold until the next step. */
bool ledger_batch_at(const ledger *l, size_t position, ledger_batch_view *out);
bool ledger_find_batch(const ledger *l, uint64_t number, ledger_batch_view *out);
bool ledger_find_job(const ledger *l, uint64_t batch, uint32_t index, ledger_job_row *out);
bool ledger_find_lease(const ledger *l, uint64_t holder, uint64_t lease, ledger_job_row *out);
bool ledger_find_actor(const ledger *l, uint64_t id, ledger_actor_view *out);
/* For how long it has run jobs and ended none, if that is unusual in this fleet. Otherwise 0. */
int64_t ledger_stalled_ms(const ledger *l, uint64_t id);

/* Short names such as "paper-code" and "wrong-digest"; "unknown" for a value out of range. */
const char *ledger_policy_name(ledger_policy policy);
const char *ledger_cause_name(ledger_cause cause);
const char *ledger_verdict_name(ledger_verdict verdict);
