/* Measures one pair of checkpoints in RAM, and prints JSON for run.py. */
#include "base/cpu.h"
#include "base/text.h"
#include "checkpoint/json.h"
#include "entropy.h"
#include "trials.h"
#include "unrelated.h"

#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_ROUNDS 9
/* An anchor takes as long as all the other trials together. */
#define ANCHOR_ROUNDS 3

static const contender *const contenders[] = {
    &sparrow_adaptive, &sparrow_two_threads, &sparrow_varint, &peer_int32,
    &peer_paper,       &peer_pulse,          &peer_slime,     &peer_nemo};

typedef struct {
    const char *folder;
    uint64_t rounds;
    bool quick;
} options;

typedef struct {
    double memcmp_seconds[MOST_THREADS];
    round_trip trips[COUNT_OF(contenders)];
    patch_times patch;
    round_trip anchor;
} results;

static _Noreturn void usage(void) {
    fputs("usage: bench_codec [--quick] [--rounds N] FOLDER\n"
          "  FOLDER    holds base.safetensors and next.safetensors\n"
          "  --quick   measures only Sparrow and memcmp\n"
          "  --rounds  how many times to run each contender; its best time counts\n",
          stderr);
    exit(2);
}

static options parse_options(int count, char **words) {
    options chosen = {.rounds = DEFAULT_ROUNDS};
    for (int i = 1; i < count; i++) {
        if (strcmp(words[i], "--quick") == 0) {
            chosen.quick = true;
        } else if (strcmp(words[i], "--rounds") == 0 && i + 1 < count) {
            if (!text_to_u64(words[++i], &chosen.rounds))
                usage();
        } else if (words[i][0] != '-' && !chosen.folder) {
            chosen.folder = words[i];
        } else {
            usage();
        }
    }
    if (!chosen.folder || chosen.rounds == 0)
        usage();
    return chosen;
}

static bool takes_part(const contender *who, const options *chosen) {
    return !chosen->quick || who == &sparrow_adaptive || who == &sparrow_two_threads;
}

/* Contenders take turns, so that a busy spell on the machine slows them all alike. */
static results run_rounds(pair *versions, workspace *work, const options *chosen) {
    results best = {0};
    for (uint64_t round = 0; round < chosen->rounds; round++) {
        for (unsigned threads = 1; threads <= MOST_THREADS; threads++)
            trial_memcmp(versions, threads, &best.memcmp_seconds[threads - 1]);
        for (size_t i = 0; i < COUNT_OF(contenders); i++)
            if (takes_part(contenders[i], chosen))
                trial_round_trip(versions, work, contenders[i], &best.trips[i]);
        if (chosen->quick)
            continue;
        trial_patch(versions, work, &best.patch);
        if (round < ANCHOR_ROUNDS)
            trial_anchor(versions, work, &best.anchor);
    }
    return best;
}

/* This overwrites the newer version. */
static json_t *unrelated_bytes(pair *versions, workspace *work, unrelated_kind kind) {
    round_trip trip = {0};
    unrelated_fill(&versions->next, kind);
    trial_round_trip(versions, work, &sparrow_adaptive, &trip);
    return json_integer((json_int_t)trip.bytes);
}

static void set(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) != 0)
        die("out of memory");
}

static json_t *trip_as_json(const contender *who, const round_trip *trip) {
    return json_pack("{s:b, s:b, s:I, s:f, s:f}", "peer", who->peer, "compressing_peer",
                     who->compresses, "size", (json_int_t)trip->bytes, "encode_seconds",
                     trip->encode_seconds, "apply_seconds", trip->apply_seconds);
}

static json_t *measure(pair *versions, workspace *work, const options *chosen) {
    const step_entropy step = entropy_measure(versions);
    const results best = run_rounds(versions, work, chosen);

    json_t *report = json_object(), *trips = json_object();
    set(report, "kernel", json_string(isa_name(isa_active())));
    set(report, "rounds", json_integer((json_int_t)chosen->rounds));
    set(report, "raw_size", json_integer((json_int_t)manifest_of(&versions->next)->tensor_bytes));
    set(report, "elements", json_integer((json_int_t)step.elements));
    set(report, "changed", json_integer((json_int_t)step.changed));
    set(report, "entropy_bits", json_real(step.bits));
    set(report, "memcmp_seconds", json_real(best.memcmp_seconds[0]));
    set(report, "two_thread_memcmp_seconds", json_real(best.memcmp_seconds[1]));
    for (size_t i = 0; i < COUNT_OF(contenders); i++)
        if (takes_part(contenders[i], chosen))
            set(trips, contenders[i]->name, trip_as_json(contenders[i], &best.trips[i]));
    set(report, "trips", trips);
    if (chosen->quick)
        return report;

    json_t *extras = json_object();
    set(extras, "anchor", trip_as_json(&sparrow_anchor, &best.anchor));
    set(extras, "patch_build_seconds", json_real(best.patch.build_seconds));
    set(extras, "patch_finish_seconds", json_real(best.patch.finish_seconds));
    set(extras, "patch_write_seconds", json_real(best.patch.write_seconds));
    set(extras, "scatter_seconds", json_real(best.patch.scatter_seconds));
    set(extras, "random_bits_size", unrelated_bytes(versions, work, RANDOM_BITS));
    set(extras, "fresh_model_size", unrelated_bytes(versions, work, FRESHLY_INITIALISED));
    set(report, "extras", extras);
    return report;
}

int main(int count, char **words) {
    const options chosen = parse_options(count, words);
    pair versions;
    workspace work;
    pair_load(&versions, chosen.folder);
    workspace_open(&work);
    json_t *report = measure(&versions, &work, &chosen);
    if (json_dumpf(report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(10)) != 0 || puts("") < 0)
        die("cannot print the results");
    json_decref(report);
    workspace_close(&work);
    pair_close(&versions);
    return 0;
}
