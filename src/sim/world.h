/* The simulator's insides, shared by the files of this folder. */
#pragma once

#include "delivery/joining.h"
#include "delivery/offload.h"
#include "delivery/sources.h"
#include "delivery/yielding.h"
#include "ledger/map.h"
#include "ledger/timers.h"
#include "sim/random.h"
#include "sim/sim.h"

#define KEPT_USED_VERSIONS 4

typedef struct world world;

typedef struct {
    timer timer; /* first, so that a timer can be cast to its wakeup */
    void (*callback)(world *w, void *owner);
    void *owner;
} wakeup;

/* What an attempt at a job produced. */
typedef struct {
    uint64_t tokens;
    uint32_t step, index, longest, used_count;
    bool is_garbled;
    ledger_weights used[KEPT_USED_VERSIONS]; /* the earliest ones and the last */
} rollout;

typedef enum {
    TASK_QUEUED,
    TASK_RUNNING,
    TASK_SENT /* and not yet answered */
} task_state;

/* A job as its actor knows it. */
typedef struct {
    uint64_t lease;
    task_state state;
    bool endless;
    double began;  /* the engine's position at its start */
    uint32_t live; /* unfinished sequences: the first ones, as `lengths` is in falling order */
    uint32_t lengths[SIM_MAX_GROUP];
    rollout output;
} task;

typedef struct host host;

typedef enum {
    TRANSFER_IDLE,
    TRANSFER_WAITING, /* for its relay, or for the end of an upload */
    TRANSFER_ASKING,
    TRANSFER_FLOWING,
    TRANSFER_STAGING
} transfer_state;

/* A snapshot or a cumulative delta. */
typedef struct {
    bool exists;
    int64_t version, began_at;
} made_file;

/* A host's fetching over a WAN. */
typedef struct {
    transfer_state state;
    uint64_t held, version, goal;
    file_key file;
    parcel_kind kind;
    bool has_joined, took_snapshot;
    bool may_be_bettered;          /* it is a start that a relay could give, once that is ready */
    int64_t made_from, made_until; /* when its file is written, if that is made on demand */
    uint64_t started_at_version;   /* as a relay, it has no deltas up to this one */
    int64_t anchor;
    unsigned anchor_kept_for;
    made_file snapshot;
    file_key recent[RELAY_KEPT_FILES]; /* what it can serve as a relay, newest first */
    bool bypassing;                    /* its relay lacked a file, so the hub serves it for now */
    bool via_bucket, chases_upload;    /* the second: the file was still going up when it began */
    int64_t missing_at;                /* when a relay that lacks the file reports that */
    double done, size, rate;           /* bytes, and bytes a millisecond */
    wan_limit limit;
    const host *assigned_relay;
    const host *relay; /* that it is fetching from, or NULL for the hub */
    bool relay_has_it; /* the relay has opened the file, so newer files cannot evict it */
    int64_t began_at;
    uint64_t bandwidth; /* measured on the last transfer */
} transfer;

/* One direction of a host's link. */
typedef struct {
    int64_t free_at; /* when all that is queued has left */
} lane;

struct host {
    const sim_host *spec;
    uint64_t id;         /* of its process, or 0 while there is none */
    uint64_t connection; /* 0 while it is disconnected */
    bool draining, activating;
    uint32_t active_incidents[SIM_INCIDENT_KINDS]; /* a count for each kind */
    double slowdown;
    uint64_t active, staged, incoming;

    task *tasks;
    size_t task_count, task_capacity;
    double position; /* tokens that one sequence would have by now, had it always run */
    int64_t advanced_at;

    const sim_link *link; /* may be NULL */
    lane down, up;
    int64_t troubled_at; /* when an incident last befell it, or its connection was last made */

    /* The hub's side. */
    uint64_t hub_connection, hub_id, reported_version;

    wakeup decode, activation, fetch, heartbeat;

    /* Over a WAN. */
    const wan_place *place;
    recipient recipient;
    char region_name[8];
    transfer transfer;
    double sending_until;
    double link_free_at; /* of its own link, if it is lone */
    int64_t heard_at;    /* when its last message reaches the hub */
    rng preemption_rng;
    wakeup preemption;
};

typedef enum {
    TO_HUB,
    TO_HOST_GRANT,
    TO_HOST_REVOKE,
    TO_HOST_RECALL,
    TO_HOST_ANSWER
} message_kind;

typedef struct {
    wakeup arrival;
    message_kind kind;
    host *host;
    uint64_t connection;
    ledger_event event; /* to the hub */
    rollout output;
    ledger_job_row job; /* to a host */
    uint64_t leases[];
} message;

/* A prompt: its row as the hub has stored it, and what has become of it. */
typedef struct {
    ledger_job_row row;
    rollout output;
    uint64_t acknowledged; /* the lease whose result the hub acknowledged as stored */
    uint32_t starts, consumed;
} prompt;

typedef struct {
    bool stored, begun, extended;
    ledger_batch_row row;
    uint32_t job_count;         /* stored */
    prompt *prompts;            /* one per group, plus one for a replacement */
    uint64_t tokens, sequences; /* that the step trained on */
    uint32_t longest;
    int64_t trained_at;
} step_record;

/* An action that waits for the hub's next commit. */
typedef struct {
    ledger_action action;
    bool is_answer; /* true for the reply to a result, which is not a ledger action */
    ledger_verdict verdict;
    host *host;
    uint64_t connection;
    rollout output;
} pending;

typedef struct {
    ledger *ledger; /* NULL while the hub is down */
    ledger_run_row run;
    uint64_t head;
    catalog catalog;
    pending *pending;
    size_t pending_count, pending_capacity;
    wakeup tick, commit;
} hub_model;

typedef struct {
    uint64_t id;    /* 0 while there is no process */
    uint64_t epoch; /* 0 until the hub has confirmed one */
    uint32_t step, first_step, submitted, released, saved_step;
    uint64_t first_version;
    bool training, must_publish;
    wakeup trained, stall_timeout;
} trainer_model;

typedef struct {
    int64_t at;
    double speed;
} speed_change;

/* How much of a file a source has, and how fast that grows. */
typedef struct {
    double bytes, rate;
    wan_limit limit;
} supply;

#define SIM_UPLOADS 32

typedef struct {
    upload_name name;
    double done, size, rate; /* bytes, and bytes a millisecond */
    int64_t made_from, made_until;
} sim_upload;

typedef struct {
    bucket_contents contents;
    sim_upload uploads[SIM_UPLOADS];
    size_t count;
    uint64_t planned_at_head;
    wan_limit limit; /* of the uploads */
} bucket_model;

typedef struct {
    uint64_t newest; /* the hub's head, or the version after it while that is being published */
    int64_t began_at, extracted_at;
    yielding yielding;
    bool sources_are_assigned; /* cleared when a host joins or leaves */
    recipient **recipients;    /* room for one per host */
    bool trainer_waits;
    wakeup extracted, resumed, committed, rebalance;
    int64_t advanced_at;
    double *demands;                                      /* room for one per host, and one more */
    double uplink_free_at, link_free_at[WAN_MAX_REGIONS]; /* towards the hub */
    double cdn_free_at[WAN_MAX_REGIONS];
    made_file cumulative;
    bucket_model bucket;
} wan_model;

typedef struct {
    bool counting, drawing, is_in[WAN_PHASE_COUNT];
    int64_t began_at, since[WAN_PHASE_COUNT];
} meter;

typedef struct incident_run incident_run;

struct world {
    const sim_scenario *scenario;
    sim_result *result;
    spw_error error;
    bool finished, cut_short;
    int64_t now;
    timer_queue wakeups;
    rng noise;
    uint64_t last_id;

    hub_model hub;
    trainer_model trainer;
    wan_model wan;
    meter meter;
    host *hosts;
    id_map hosts_by_id;
    step_record *steps;
    incident_run *incidents;

    id_map live_leases; /* as the checks see them */
    struct watched_lease *watched;
    uint64_t last_sent_lease;
    int64_t deadline_ms;

    speed_change *speeds;
    size_t speed_count, speed_capacity;
    double possible_tokens, generated_tokens, draining_tokens;
};

static inline ledger_weights weights_of(uint64_t version) {
    ledger_weights weights = {.version = version};
    uint64_t mark = random_fork((rng){0}, version).state;
    memcpy(&weights.digest, &mark, sizeof mark);
    return weights;
}

static inline bool is_running(const host *h) {
    return h->id && !h->active_incidents[SIM_PAUSE];
}

static inline const wan_region *region_of(const world *w, const host *h) {
    return &w->scenario->wan->regions[h->place->region];
}

/* world.c */
void wake_after(world *w, wakeup *what, int64_t delay);
void wake_cancel(world *w, wakeup *what);
/* Ends the run. The first failure is the one reported. */
void world_fail(world *w, spw_status status, const char *format, ...) PRINTF_LIKE(3);
/* Ends the run unless `succeeded`, which it returns. */
bool world_allocated(world *w, bool succeeded);

/* network.c */
void send_to_hub(world *w, host *h, ledger_event event, const rollout *output);
void send_to_host(world *w, host *h, message_kind kind, const ledger_job_row *job);
/* Messages in flight are lost, and the hub notices some time later. */
void connection_break(world *w, host *h);
int64_t transfer_ms(const sim_host *spec, uint64_t bytes);
void network_free(world *w);

/* queues.c */
/* How long a message that is sent now waits for its host's link, and takes to get onto it. */
int64_t queue_message(world *w, const message *m);
void queues_reset(host *h);

/* transfers.c */
void transfer_publish(world *w);
void transfer_reset(world *w, host *h, uint64_t held);
void transfer_begin(world *w, host *h);
void transfer_arrived(world *w, host *h);
/* Gives up the file under way, and asks again. */
void transfer_restart(world *w, host *h);

/* joins.c */
/* Sets the host's next file, its kind, size and source, as the hub would. False if it must wait. */
bool joins_choose(world *w, host *h);
/* Whether the host, as a relay, has this step. */
bool joins_relay_has_step(const world *w, const host *relay, const file_key *step);
/* How long the host's download of the base model takes, if it begins now. */
int64_t joins_fetch_base_ms(world *w, const host *h);

/* Begins a cumulative delta, unless the last is still fresh. False if it must wait. */
bool joins_make_cumulative(world *w);
uint64_t joins_cumulative_bytes(const world *w, int64_t version);
int64_t joins_cumulative_ms(const world *w);

/* bucket_model.c */
/* The bucket starts with version 0. */
void bucket_model_open(world *w);
void bucket_model_on_publish(world *w);
/* Whether the publisher's answer waits for the bucket. */
bool bucket_model_lacks_newest(const world *w);
/* Decides whether the host's transfer comes from the bucket, and if so has its file go up. */
void bucket_model_choose(world *w, host *h);
supply bucket_model_supply(const world *w, const transfer *t);
/* What a transfer that has arrived lost to the parts' size and to requests. */
int64_t bucket_model_delay_ms(const world *w, const host *h);
/* The most that its requests can carry, in bytes a millisecond. */
double bucket_model_read_rate(const world *w, const host *h);
void bucket_model_advance(world *w, double elapsed_ms);
/* Ends the uploads that are whole, and begins the next. Returns whether one has ended. */
bool bucket_model_settle(world *w);
/* What the uploads would take of the uplink, in bytes a millisecond. */
double bucket_model_demand(const world *w);
void bucket_model_set_rates(world *w, double given);
double bucket_model_next_change_ms(const world *w);

/* store_model.c */
void store_model_commit(world *w, uint64_t number);
/* What the hub would offer to a host that holds this version, or LEDGER_NO_VERSION. */
file_key store_model_next_file(const world *w, const host *h, uint64_t held);
/* `own` takes the digest that the request points to. */
route_request store_model_request(const world *w, const host *h, uint64_t held, spw_digest *own);
spw_version store_model_version(const world *w, int64_t number);
uint64_t store_model_bytes(const world *w, const file_key *key);

/* flows.c */
void flows_advance(world *w);
/* Brings each host's relay up to date, if hosts have come, gone or become ready. */
void flows_assign_sources(world *w);
/* Call before changing a transfer. Rates are recomputed after all changes at this instant. */
void flows_change(world *w);
/* How long a host's next message waits for the link, if it is a result of so many tokens. */
int64_t flows_upstream_ms(world *w, host *h, uint64_t tokens);

/* meter.c */
void meter_batch_taken(world *w, uint32_t step);
void meter_phase(world *w, wan_phase phase, bool is_in);
void meter_host_phase(world *w, const host *h, wan_phase phase, bool is_in);
void meter_waited(world *w, wan_limit limit, double ms);
void meter_crossed(world *w, const host *h, double bytes);
void meter_fetched(world *w, const host *h, double bytes);
void meter_written(world *w, double bytes, double overhead_bytes);
void meter_requests(world *w, double reads, double writes);
void meter_joined(world *w, double bytes);
void meter_synced(world *w, int64_t trained_at);

/* hub_model.c */
void hub_model_start(world *w);
void hub_model_stop(world *w);
/* Adds the counters of this hub process to the result. */
void hub_model_tally(const world *w);
spw_status hub_model_step(world *w, const ledger_event *event, const rollout *output);
/* When the hub handles something due at `due`: later, in a large fleet, where work is batched. */
int64_t hub_model_turn(const world *w, int64_t due);
void hub_model_receive(world *w, message *m);
void hub_model_publish(world *w);

/* trainer_model.c */
void trainer_model_start(world *w);
void trainer_model_stop(world *w);
void trainer_model_reconnect(world *w);
void trainer_model_poll(world *w);

/* host.c */
void host_start(world *w, host *h, uint64_t version);
void host_stop(world *w, host *h);
void host_connect(world *w, host *h);
void host_fetch(world *w, host *h);
void host_stage(world *w, host *h, uint64_t version);
void host_receive(world *w, const message *m);
/* Starts whatever the host can now do. Call engine_advance() before a change, and this after. */
void host_work(world *w, host *h);

/* engine.c */
void engine_advance(world *w, host *h);
/* False if the job fails. */
bool engine_admit(world *w, host *h, task *t);
void engine_note_weights(const host *h, task *t);
uint64_t engine_tokens(const world *w, const host *h, const task *t);
/* Until the next sequence ends, or SIM_FOREVER. */
int64_t engine_wait_ms(const world *w, const host *h);

/* incidents.c */
bool incidents_open(world *w);
void incidents_arm(world *w, uint32_t step);
/* Starts the preemptions of a host on a WAN, which come at random times. */
void incidents_arm_preemption(world *w, host *h);

/* checks.c */
void check_step(world *w, const ledger_event *event, const ledger_outcome *outcome);
void check_stored(world *w, const pending *p);
void check_restored(world *w);
void check_rows_match(world *w, const step_record *s);
void check_consumed(world *w, const prompt *p);
void check_all_consumed(world *w);

/* bounds.c */
void bounds_note_speed(world *w);
void bounds_compute(world *w);
