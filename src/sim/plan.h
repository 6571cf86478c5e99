/* Planning a run: one fleet under several ways to sync weights, each against an ideal network.
 * docs/reference/planning.md describes the scenario file, the model and the figures. */
#pragma once

#include "sim/sim.h"

#include <jansson.h>

#define PLAN_FORMAT 1
#define PLAN_MAX_SYSTEMS 32
#define PLAN_MOST_LAG 8
#define PLAN_NAME_BYTES 64
#define PLAN_SMALL_GAP 0.02
#define PLAN_MEGABIT 125000.0
#define PLAN_MOST_MBIT 1e6

typedef struct {
    char name[PLAN_NAME_BYTES];
    ledger_policy policy;
    uint64_t delta_bytes, anchor_bytes, dense_bytes;
    wan_sync sync;
} plan_system;

typedef struct {
    uint64_t seed;
    sim_workload work;         /* its steps are the measured ones, a multiple of lag + 1 */
    uint32_t lag, carry_steps; /* as in sim_scenario */
    bool in_flight;
    int64_t train_ms, checksum_ms;
    double uplink, result_bytes_per_token, usd_per_hour;

    bool has_bucket;
    wan_bucket bucket;
    struct {
        double read_gb, written_gb, stored_gb_month, million_reads, million_writes;
    } bucket_usd;

    wan_region regions[WAN_MAX_REGIONS];
    double usd_per_gb[WAN_MAX_REGIONS];
    size_t region_count;
    sim_host hosts[LEDGER_MAX_ACTORS]; /* their speeds and capacities */
    wan_place places[LEDGER_MAX_ACTORS];
    size_t host_count;
    bool fills_gradually; /* as in sim_scenario; only the benchmarks set it */
    plan_system systems[PLAN_MAX_SYSTEMS];
    size_t system_count;

    json_t *assumed; /* times that were not given, by their fields' names */
} plan_scenario;

/* Errors name the file, the field and what was expected. */
spw_status plan_load(const char *path, plan_scenario **out, spw_error *err);
void plan_free(plan_scenario *scenario);

/* A figure that does not exist is NAN. */
typedef struct {
    double step_seconds, tokens_per_second, gap, sync_seconds, egress_bytes, tokens_per_usd,
        least_mbit_per_second;
    double join_bytes, egress_usd, usd; /* for a step, like `egress_bytes`; `usd` includes egress */
    double uplink_bytes, bucket_usd;    /* the same; the second is for requests and storage */
    double capacity_share; /* of what the engines could generate, if all were always there */
    const char *bottleneck;
    wan_result run;
} plan_outcome;

typedef enum {
    PLAN_MORE_LAG,
    PLAN_IN_FLIGHT,
    PLAN_PUBLISH_BEHIND,
    PLAN_CHANGE_COUNT
} plan_change;

typedef struct {
    plan_outcome ideal, systems[PLAN_MAX_SYSTEMS];
    size_t fastest; /* among the systems */
    /* What each change would give that system. They count only where they help. */
    plan_outcome changed[PLAN_CHANGE_COUNT];
    bool helps[PLAN_CHANGE_COUNT];
} plan_report;

spw_status plan_run(const plan_scenario *scenario, plan_report *report, spw_error *err);
/* Simulates one system once. It leaves out the gap, the bottleneck and the least bandwidth. */
spw_status plan_measure(const plan_scenario *scenario, const plan_system *system, plan_outcome *out,
                        spw_error *err);

/* ---- costs.c: sizes and times from the codec's benchmark ------------------------------------- */

typedef enum {
    PLAN_ADAPTIVE,
    PLAN_VARINT,
    PLAN_RAW
} plan_encoding;

typedef enum {
    PLAN_UNQUANTIZED,
    PLAN_FP8,
    PLAN_INT8
} plan_format;

typedef struct {
    double parameters, bytes, share_changed;
    double adaptive_bits;    /* bits per change, measured from a real delta; or 0 */
    double cumulative_share; /* a cumulative delta's size, as a share of an anchor's */
    plan_format format;
    double quantized_share; /* of the parameters; the fields above are for the model unquantized */
} plan_model;

typedef struct {
    double delta_bytes, anchor_bytes, encode_seconds, decode_seconds, stage_seconds,
        anchor_decode_seconds, anchor_encode_seconds, strong_hash_seconds;
} plan_costs;

/* The model's size as it is published. */
double plan_served_bytes(const plan_model *weights);
plan_costs plan_costs_of(const plan_model *weights, plan_encoding encoding);
