/* Simulates a whole run in virtual time: a trainer, a hub, actors and their engines. The hub's
 * ledger, catalog and delivery rules are the real code.
 *
 * The scenario and its seed determine the run. Every run checks the ledger's invariants. */
#pragma once

#include "ledger/ledger.h"
#include "sim/wan.h"

#define SIM_MAX_GROUP 64
#define SIM_FOREVER (-1)

/* An engine decodes all its sequences together. Each gets `stream_speed`, or an equal share of
 * `speed` if that is less. */
typedef struct {
    double speed, stream_speed; /* tokens a second */
    uint32_t capacity;          /* jobs at once */
    uint64_t bandwidth;         /* bytes a second */
    int64_t latency_ms;         /* one way */
} sim_host;

/* What jobs and results meet between the hub and one host. Each direction has its own queue. */
typedef struct {
    uint64_t down, up; /* bytes a second, from the hub and to it */
    /* Small messages then wait behind large ones, and the actor cannot hand a grant back. */
    bool is_first_release;
} sim_link;

typedef enum {
    SIM_CRASH,     /* the actor dies without notice; a new one starts after the duration */
    SIM_PREEMPT,   /* like a crash, but the actor first tells the hub that it is leaving */
    SIM_DRAIN,     /* like a preemption, but the actor first finishes its running jobs */
    SIM_PAUSE,     /* the process is stopped, with its connection open */
    SIM_PARTITION, /* the actor keeps working, but its messages are lost */
    SIM_SLOW,      /* its engine is `factor` times slower */
    SIM_BREAK,     /* its engine fails every job */
    SIM_CORRUPT,   /* its engine has damaged weights, which only its results show */
    SIM_REVERT,    /* its engine is back on version 0, which only its results show */
    SIM_GARBLE,    /* its results look sound to the hub, and the trainer refuses them */
    SIM_HOARD,     /* the jobs that it starts never end */
    SIM_HUB_CRASH,
    SIM_TRAINER_CRASH, /* a new trainer resumes from the last checkpoint */
    SIM_INCIDENT_KINDS
} sim_incident_kind;

typedef struct {
    sim_incident_kind kind;
    uint32_t step; /* it happens `delay_ms` after the first job of this step starts */
    int64_t delay_ms;
    int64_t duration_ms; /* or SIM_FOREVER */
    uint32_t host;
    double factor;
} sim_incident;

/* Lengths are log-normal, and drawn again each time a job starts. */
typedef struct {
    uint32_t steps, groups, group_size;
    double median_tokens, sigma;
    uint32_t most_tokens;
    double poison_share;  /* of prompts that fail on any engine */
    double endless_share; /* of prompts that never end, and keep reporting progress */
    double replace_share; /* of batches in which the trainer asks for one more group */
    /* Sizes count only over links. This share of jobs, and of results, has the size given here,
     * and the rest a hundredth of it. */
    double large_share;
    uint32_t job_bytes, result_bytes;
} sim_workload;

typedef spw_status (*sim_step_fn)(ledger *l, const ledger_event *event, int64_t now,
                                  ledger_outcome *out, spw_error *err);

typedef struct {
    uint64_t seed;
    sim_workload work;
    ledger_options options;
    uint32_t lag;
    /* Only over a WAN. If not 0, a step takes the first groups to finish, and a group may wait for
     * this many steps beyond the lag. */
    uint32_t carry_steps;
    uint32_t checkpoint_steps; /* 0: only the start is saved */
    int64_t train_ms;          /* from a finished batch to the next version's commit */
    int64_t activation_ms;     /* the engine's pause */
    int64_t heartbeat_ms;
    int64_t commit_ms;    /* how long the hub gathers rows before it writes them */
    int64_t stall_ms;     /* the run has failed if the trainer waits longer for a batch */
    int64_t job_limit_ms; /* or if a job ends later than this after its first grant; 0: no limit */
    uint64_t delta_bytes, anchor_bytes;
    uint64_t dense_bytes; /* of the weights; raised to `anchor_bytes` if it is less */
    double repeat_share;  /* of messages that arrive again, late */

    const sim_host *hosts; /* each starts with version 0 active */
    size_t host_count;
    /* Then every sequence slows the others a little, and an engine only approaches its `speed`. */
    bool fills_gradually;
    const sim_link *links; /* one for each host; if NULL, messages take only their latency */
    const sim_incident *incidents;
    size_t incident_count;
    /* If NULL, each host has its own link and encoding takes no time. Otherwise there are no
     * incidents, a region's hosts are adjacent, and the run ends after its measured steps. */
    const wan_scenario *wan;

    /* May be NULL. `actor` is the id of the process on the incident's host. */
    void (*on_incident)(const sim_incident *incident, bool begins, uint64_t actor, int64_t now);
    sim_step_fn step; /* what is being checked: ledger_step() if NULL */
} sim_scenario;

typedef struct {
    int64_t elapsed_ms; /* until the trainer takes the last batch */
    /* Lower bounds for any scheduler: all the work done at the fleet's total speed, and the
     * critical path through training, transfer and each batch's longest rollout. */
    double work_bound_ms, chain_bound_ms;
    /* Shares of what the engines could have generated. */
    double idle_share, draining_share, wasted_share;
    uint64_t tokens, dropped_jobs;
    uint64_t restarts; /* starts of jobs that had been started before */
    uint64_t verdicts[LEDGER_VERDICT_COUNT], lost_leases[LEDGER_CAUSE_COUNT];
    double *mean_lengths; /* set by the caller: NULL, or room for one per step */
    wan_result *wan;      /* set by the caller, if the scenario has one */
} sim_result;

/* SPW_MISMATCH means that an invariant was broken, and the message says which. SPW_TIMEOUT means
 * that a run over a WAN stalled, which a scenario can cause without any bug. */
spw_status sim_run(const sim_scenario *scenario, sim_result *result, spw_error *err);
