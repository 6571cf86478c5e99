/* The scenario file of `sparrow plan`. */
#include "base/file.h"
#include "base/text.h"
#include "codec/survey.h"
#include "delivery/sources.h"
#include "protocol/limits.h"
#include "sim/fields.h"
#include "sim/plan.h"

#include <stdlib.h>

#define LEAST_S 0.001
#define MOST_S 1e6
#define MOST_PARAMETERS 1e14
#define MOST_TOKENS 1e7
#define MOST_PRICE 1e6
#define MOST_PROMPTS 16384
#define MOST_STEPS 10000
#define MOST_MEASURED_JOBS 500000
#define USUAL_STEPS 24
#define USUAL_RANDOM_STEPS 200
#define USUAL_MEASURED_JOBS 16384

/* Assumptions, for what a scenario does not give. */
#define COPY_BYTES_PER_S 25e9 /* one PCIe 4 link */
#define CHECKSUM_BYTES_PER_S 100e9
#define PAUSE_S 1
#define REQUEST_S 0.1
#define CUMULATIVE_SHARE 0.11
#define QUANTIZED_SHARE 0.85            /* Qwen3-8B's projections */
#define PAPER_BYTES_PER_S (16.38e9 / 5) /* the paper reports 5 s for an 8B model */

typedef struct {
    plan_scenario *plan;
    plan_model model;
    double copy_seconds;
    int64_t stall_ms;
} reading;

static int64_t to_ms(double seconds) {
    return llround(1000 * seconds);
}

static double read_rate(const fields *f, const char *name, double usual_mbit) {
    return PLAN_MEGABIT * field_number(f, name, 0.001, PLAN_MOST_MBIT, usual_mbit);
}

static double read_price(const fields *f, const char *name) {
    return field_number(f, name, 0, MOST_PRICE, 0);
}

/* Reads a time that must be positive. If it is absent, the default is noted as an assumption. */
static double read_or_assume(const reading *r, const fields *f, const char *name, double usual) {
    double seconds = field_number(f, name, LEAST_S, MOST_S, fmax(LEAST_S, usual));
    if (!field_is_given(f, name))
        json_object_set_new(r->plan->assumed, name, json_real((double)to_ms(seconds) / 1000));
    return seconds;
}

/* ---- The model ---- */

static spw_status measure_delta(const char *path, plan_model *out, spw_error *err) {
    delta_survey survey;
    TRY(survey_delta(path, &survey, err));
    uint64_t adaptive_blocks = 0;
    for (size_t i = 0; i < survey.header.manifest.tensor_count; i++)
        adaptive_blocks +=
            survey.tensors[i].blocks[BLOCK_CONDITIONED] + survey.tensors[i].blocks[BLOCK_INTEGER];
    const spw_delta_stats stats = survey.stats;
    bool is_step = survey.header.has_base && stats.changed;
    survey_free(&survey);
    if (!is_step)
        return FAIL(err, SPW_INVALID, "%s is an anchor, or changes nothing", path);
    *out = (plan_model){.parameters = (double)stats.elements,
                        .bytes = (double)stats.dense_bytes,
                        .share_changed = (double)stats.changed / (double)stats.elements};
    if (adaptive_blocks)
        out->adaptive_bits = 8 * (double)stats.delta_bytes / (double)stats.changed;
    return SPW_OK;
}

static void read_delta(const fields *f, const char *scenario_path, plan_model *out) {
    const char *name = field_text(f, "delta", PATH_MAX, NULL), *slash = strrchr(scenario_path, '/');
    char path[2 * PATH_MAX];
    int folder_length = slash && *name != '/' ? (int)(slash + 1 - scenario_path) : 0;
    snprintf(path, sizeof path, "%.*s%s", folder_length, scenario_path, name);
    spw_error why;
    if (field_is_given(f, "share_changed"))
        field_fail(f, "share_changed", "comes from the delta: give only one of the two");
    if (f->err->status == SPW_OK && measure_delta(path, out, &why) != SPW_OK)
        field_fail(f, "delta", "must be one step's delta: %s", why.message);
}

static void read_format(const reading *r, const fields *f, plan_model *m) {
    m->format = field_choice(f, "quantize", "none, fp8, int8");
    const bool has_share = field_is_given(f, "quantized_share");
    if (m->format == PLAN_UNQUANTIZED) {
        if (has_share)
            field_fail(f, "quantized_share", "needs quantize to be fp8 or int8");
        return;
    }
    if (field_is_given(f, "delta"))
        field_fail(f, "quantize", "goes with share_changed: a delta is taken as it is");
    m->quantized_share = field_number(f, "quantized_share", 0.001, 1, QUANTIZED_SHARE);
    if (!has_share)
        json_object_set_new(r->plan->assumed, "quantized_share", json_real(QUANTIZED_SHARE));
}

static plan_model read_model(const reading *r, const fields *root, const char *scenario_path) {
    fields f = field_object(
        root, "model",
        "parameters, share_changed, delta, cumulative_share, quantize, quantized_share");
    bool has_delta = field_is_given(&f, "delta");
    plan_model m = {.parameters = 1, .bytes = 2};
    if (has_delta)
        read_delta(&f, scenario_path, &m);
    /* The minimum of 10,000 catches the likeliest mistake, a count given in billions. */
    double parameters = field_number(&f, "parameters", 1e4, MOST_PARAMETERS,
                                     has_delta ? m.parameters : FIELD_REQUIRED);
    if (!has_delta)
        m.share_changed = field_number(&f, "share_changed", 1e-6, 1, FIELD_REQUIRED);
    m.bytes *= parameters / m.parameters;
    m.parameters = parameters;
    m.cumulative_share = field_number(&f, "cumulative_share", 0.001, 1, CUMULATIVE_SHARE);
    read_format(r, &f, &m);
    return m;
}

/* ---- The work and the fleet ---- */

static void read_trainer(reading *r, const fields *root) {
    fields f = field_object(root, "trainer",
                            "train_seconds, copy_seconds, publish_behind, checksum_seconds, "
                            "mbit_per_second, usd_per_hour");
    r->plan->train_ms = to_ms(field_number(&f, "train_seconds", LEAST_S, MOST_S, FIELD_REQUIRED));
    r->copy_seconds =
        read_or_assume(r, &f, "copy_seconds", plan_served_bytes(&r->model) / COPY_BYTES_PER_S);
    const double checksum_seconds = r->model.bytes / CHECKSUM_BYTES_PER_S;
    const bool is_behind = field_switch(&f, "publish_behind", false);
    r->plan->checksum_ms =
        to_ms(is_behind ? read_or_assume(r, &f, "checksum_seconds", checksum_seconds)
                        : field_number(&f, "checksum_seconds", LEAST_S, MOST_S,
                                       fmax(LEAST_S, checksum_seconds)));
    r->stall_ms = is_behind ? r->plan->checksum_ms : 0;
    r->plan->uplink = read_rate(&f, "mbit_per_second", WAN_UNLIMITED / PLAN_MEGABIT);
    r->plan->usd_per_hour = read_price(&f, "usd_per_hour");
}

static void read_bucket(reading *r, const fields *root) {
    plan_scenario *p = r->plan;
    p->has_bucket = field_is_given(root, "bucket");
    if (!p->has_bucket)
        return;
    fields f = field_object(
        root, "bucket",
        "write_mbit_per_second, read_mbit_per_second, request_seconds, usd_per_gb_read, "
        "usd_per_gb_written, usd_per_gb_month, usd_per_million_reads, usd_per_million_writes");
    p->bucket = (wan_bucket){read_rate(&f, "write_mbit_per_second", PLAN_MOST_MBIT),
                             read_rate(&f, "read_mbit_per_second", PLAN_MOST_MBIT),
                             1000 * read_or_assume(r, &f, "request_seconds", REQUEST_S)};
    p->bucket_usd.read_gb = read_price(&f, "usd_per_gb_read");
    p->bucket_usd.written_gb = read_price(&f, "usd_per_gb_written");
    p->bucket_usd.stored_gb_month = read_price(&f, "usd_per_gb_month");
    p->bucket_usd.million_reads = read_price(&f, "usd_per_million_reads");
    p->bucket_usd.million_writes = read_price(&f, "usd_per_million_writes");
}

static void read_work(plan_scenario *p, const fields *root) {
    fields f = field_object(root, "batch",
                            "prompts, group, median_tokens, sigma, max_tokens, bytes_per_token, "
                            "max_lag, mean_lag, in_flight");
    sim_workload *work = &p->work;
    work->groups = field_count(&f, "prompts", 1, MOST_PROMPTS, FIELD_REQUIRED);
    work->group_size = field_count(&f, "group", 1, SIM_MAX_GROUP, FIELD_REQUIRED);
    work->median_tokens = field_number(&f, "median_tokens", 1, MOST_TOKENS, FIELD_REQUIRED);
    work->sigma = field_number(&f, "sigma", 0, 3, 0);
    work->most_tokens = field_count(&f, "max_tokens", (uint32_t)ceil(work->median_tokens),
                                    (uint32_t)MOST_TOKENS, MOST_TOKENS);
    p->result_bytes_per_token = field_number(&f, "bytes_per_token", 0, 1e4, 8);
    const uint32_t max_lag = field_count(&f, "max_lag", 0, PLAN_MOST_LAG, 1);
    p->lag = field_count(&f, "mean_lag", 0, max_lag, max_lag);
    p->carry_steps = max_lag - p->lag;
    p->in_flight = field_switch(&f, "in_flight", false);
}

static void read_steps(plan_scenario *p, const fields *root) {
    sim_workload *work = &p->work;
    bool is_random = work->sigma > 0;
    for (size_t i = 0; i < p->host_count; i++)
        is_random |= p->places[i].preemptions_per_hour > 0;
    uint32_t most = (uint32_t)min_u64(MOST_STEPS, MOST_MEASURED_JOBS / work->groups);
    uint32_t usual = (uint32_t)min_u64(is_random ? USUAL_RANDOM_STEPS : USUAL_STEPS,
                                       max_u64(4, USUAL_MEASURED_JOBS / work->groups));
    /* The lag makes steps come in cycles of this length. */
    uint32_t cycle = p->lag + 1;
    work->steps = (field_count(root, "steps", 1, most, usual) + p->lag) / cycle * cycle;
    p->seed = field_count(root, "seed", 0, UINT32_MAX, 0);
}

static void read_actors(const reading *r, const fields *f) {
    plan_scenario *p = r->plan;
    uint32_t count = field_count(f, "count", 1, LEDGER_MAX_ACTORS, 1);
    sim_host host = {.speed = field_number(f, "tokens_per_second", 0.01, 1e12, FIELD_REQUIRED)};
    host.stream_speed = field_number(f, "sequence_tokens_per_second", 0.01, 1e12, host.speed);
    host.capacity = field_count(f, "capacity", 1, LEDGER_MAX_CAPACITY, FIELD_REQUIRED);
    wan_place place = {.region = (uint32_t)p->region_count};
    place.pause_ms = to_ms(read_or_assume(r, f, "pause_seconds", PAUSE_S));
    place.preemptions_per_hour = field_number(f, "preemptions_per_hour", 0, 60, 0);
    place.replace_ms = to_ms(field_number(f, "replace_seconds", 0, MOST_S, 120));
    p->usd_per_hour += count * read_price(f, "usd_per_hour");
    if (p->host_count + count > LEDGER_MAX_ACTORS)
        field_fail(f, "count", "brings the actors above the limit of %d", LEDGER_MAX_ACTORS);
    for (; count && p->host_count < LEDGER_MAX_ACTORS; count--, p->host_count++) {
        p->hosts[p->host_count] = host;
        p->places[p->host_count] = place;
    }
}

static void read_region(const reading *r, const fields *f) {
    plan_scenario *p = r->plan;
    wan_region *region = &p->regions[p->region_count];
    field_text(f, "name", PLAN_NAME_BYTES, ""); /* validated, but only a label for people */
    region->bandwidth = read_rate(f, "mbit_per_second", FIELD_REQUIRED);
    region->round_trip_ms = field_number(f, "round_trip_ms", 0, 2000, FIELD_REQUIRED);
    region->loss = field_number(f, "loss", 0, 0.05, 0);
    region->cubic = field_choice(f, "tcp", "bbr, cubic") == 1;
    region->lan_bandwidth = read_rate(f, "lan_mbit_per_second", 10000);
    region->cdn_bandwidth = read_rate(f, "cdn_mbit_per_second", 0);
    region->is_lone = field_switch(f, "lone", false);
    p->usd_per_gb[p->region_count] = read_price(f, "usd_per_gb");
    for (size_t i = 0, count = field_list(f, "actors", LEDGER_MAX_ACTORS); i < count; i++) {
        fields actors = field_item(
            f, "actors", i,
            "count, tokens_per_second, sequence_tokens_per_second, capacity, pause_seconds, "
            "usd_per_hour, preemptions_per_hour, replace_seconds");
        read_actors(r, &actors);
    }
    p->region_count++;
}

/* ---- Systems ---- */

static plan_system *add_system(const reading *r, const char *name, plan_encoding encoding) {
    plan_system *s = &r->plan->systems[r->plan->system_count++];
    plan_costs costs = plan_costs_of(&r->model, encoding);
    *s = (plan_system){.delta_bytes = (uint64_t)llround(costs.delta_bytes),
                       .anchor_bytes = (uint64_t)llround(costs.anchor_bytes),
                       .dense_bytes = (uint64_t)llround(plan_served_bytes(&r->model)),
                       .sync = {.streams = DEFAULT_STREAMS,
                                .relays = true,
                                .whole = encoding == PLAN_RAW,
                                .extract_ms = to_ms(r->copy_seconds + costs.encode_seconds),
                                .stall_ms = r->stall_ms,
                                .decode_ms = to_ms(costs.decode_seconds),
                                .stage_ms = to_ms(costs.stage_seconds),
                                .anchor_decode_ms = to_ms(costs.anchor_decode_seconds),
                                .joins = encoding != PLAN_RAW,
                                .anchor_encode_ms = to_ms(costs.anchor_encode_seconds),
                                .strong_hash_ms = to_ms(costs.strong_hash_seconds),
                                .cumulative_bytes = (uint64_t)ceil(r->model.cumulative_share *
                                                                   costs.anchor_bytes)}};
    snprintf(s->name, sizeof s->name, "%s", name);
    text_make_printable(s->name);
    return s;
}

static void add_usual_systems(const reading *r) {
    add_system(r, "dense", PLAN_RAW);
    plan_system *paper = add_system(r, "paper", PLAN_VARINT);
    paper->policy = LEDGER_POLICY_PAPER;
    paper->sync.streams = 4;
    paper->sync.joins = false;
    paper->sync.stall_ms = 0;
    paper->sync.extract_ms = to_ms(fmax(r->copy_seconds, r->model.bytes / PAPER_BYTES_PER_S));
    add_system(r, "sparrow", PLAN_ADAPTIVE);
    if (r->plan->has_bucket)
        add_system(r, "bucket", PLAN_ADAPTIVE)->sync.bucket = true;
}

static void override_ms(const fields *f, const char *name, double least_seconds, int64_t *ms) {
    if (field_is_given(f, name))
        *ms = to_ms(field_number(f, name, least_seconds, MOST_S, FIELD_REQUIRED));
}

static void read_system(const reading *r, const fields *f) {
    const char *name = field_text(f, "name", PLAN_NAME_BYTES, NULL);
    plan_system *s = add_system(r, name, field_choice(f, "encoding", "adaptive, varint, raw"));
    s->policy = field_choice(f, "scheduler", "default, paper, paper-code, even");
    s->sync.streams = field_count(f, "streams", 1, MAX_STREAMS, s->sync.streams);
    s->sync.relays = field_switch(f, "relays", s->sync.relays);
    s->sync.joins &= field_switch(f, "joins", true);
    s->sync.bucket = field_switch(f, "bucket", false);
    if (s->sync.bucket && (!r->plan->has_bucket || s->sync.whole))
        field_fail(f, "bucket", "needs the scenario's bucket, and an encoding other than raw");
    s->delta_bytes = (uint64_t)field_number(f, "delta_bytes", 1, 1e15, (double)s->delta_bytes);
    if (s->sync.whole)
        s->anchor_bytes = s->delta_bytes;
    override_ms(f, "extract_seconds", LEAST_S, &s->sync.extract_ms);
    override_ms(f, "decode_seconds", 0, &s->sync.decode_ms);
    override_ms(f, "stage_seconds", 0, &s->sync.stage_ms);
    if (s->sync.extract_ms < to_ms(r->copy_seconds))
        field_fail(f, "extract_seconds",
                   "includes the copy: it must be at least trainer.copy_seconds, %g",
                   r->copy_seconds);
}

static void read_scenario(reading *r, json_t *json, const char *path, spw_error *err) {
    /* The format is checked first, since another format may have other fields. */
    fields root = {.object = json, .err = err};
    if (json_is_object(json) && !json_is_number(json_object_get(json, "format")))
        field_fail(&root, "format", "is missing, or no number: write \"format\": %d", PLAN_FORMAT);
    else if (json_is_object(json) &&
             field_count(&root, "format", 1, UINT32_MAX, FIELD_REQUIRED) != PLAN_FORMAT)
        field_fail(&root, "format", "is newer than this release, which reads %d", PLAN_FORMAT);
    root = fields_of(json, "format, model, trainer, batch, regions, bucket, systems, steps, seed",
                     err);
    r->model = read_model(r, &root, path);
    read_trainer(r, &root);
    read_work(r->plan, &root);
    read_bucket(r, &root);
    for (size_t i = 0, count = field_list(&root, "regions", WAN_MAX_REGIONS); i < count; i++) {
        fields f = field_item(&root, "regions", i,
                              "name, mbit_per_second, round_trip_ms, loss, tcp, "
                              "lan_mbit_per_second, cdn_mbit_per_second, lone, usd_per_gb, actors");
        read_region(r, &f);
    }
    read_steps(r->plan, &root);
    if (!field_is_given(&root, "systems")) {
        add_usual_systems(r);
        return;
    }
    for (size_t i = 0, count = field_list(&root, "systems", PLAN_MAX_SYSTEMS); i < count; i++) {
        fields f = field_item(&root, "systems", i,
                              "name, encoding, streams, relays, joins, bucket, scheduler, "
                              "delta_bytes, extract_seconds, "
                              "decode_seconds, stage_seconds");
        read_system(r, &f);
    }
}

spw_status plan_load(const char *path, plan_scenario **out, spw_error *err) {
    json_t *json;
    TRY(fields_load(path, &json, err));
    reading r = {.plan = calloc(1, sizeof *r.plan)};
    spw_error mistake = {0};
    if (r.plan && (r.plan->assumed = json_object()))
        read_scenario(&r, json, path, &mistake);
    else
        error_set(&mistake, SPW_NO_MEMORY, "out of memory");
    json_decref(json);
    if (mistake.status == SPW_OK) {
        *out = r.plan;
        return SPW_OK;
    }
    plan_free(r.plan);
    error_prefix(&mistake, "%s", path);
    return error_copy(err, &mistake);
}

void plan_free(plan_scenario *scenario) {
    if (scenario)
        json_decref(scenario->assumed);
    free(scenario);
}
