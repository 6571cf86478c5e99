/* A delta's size, from docs/benchmarks/codec.md, and the codec's times. Those are the first
 * release's on a Zen 3, so they err on the slow side. */
#include "sim/plan.h"

#include <math.h>

#define ADAPTIVE_BITS 7.1 /* bits per change: the most that any measured step took */
#define MOST_MEASURED_SHARE 0.05
#define ANCHOR_SHARE 0.667

/* Seconds per GB of model: a line fitted to the cases with 0.2%, 1% and 5% changed, capped at the
 * time for an anchor. Steps were measured on two threads. */
typedef struct {
    double scan, per_share, most;
} codec_pace;

static const codec_pace encoding_pace = {0.112, 2.75, 1.45}, decoding_pace = {0.058, 4.2, 0.62};

/* The quantized layers against the same in bf16: their changes, their delta, and their anchor. */
static const struct {
    double changes, delta, anchor;
} formats[] = {[PLAN_FP8] = {1 / 11.9, 1 / 8.7, 0.62}, [PLAN_INT8] = {1 / 28.9, 1 / 15.0, 0.67}};

/* A follower drafts its patch while it decodes, for up to DRAFTED_SHARE of the elements. The paces
 * are seconds per GB of model on one thread, if every element changed. */
#define DRAFTED_SHARE 0.01
#define DRAFTING_PACE 3.17
#define DRAFTED_STAGING_PACE 1.68
#define STAGING_PACE 2.9
/* SHA-256 on two threads, in seconds per GB. */
#define STRONG_HASH_PACE 0.35

static double seconds_at(codec_pace pace, const plan_model *weights) {
    return fmin(pace.most, pace.scan + pace.per_share * weights->share_changed) * weights->bytes /
           1e9;
}

/* Bits per change: the value, and a byte for each 7 bits of a geometrically distributed gap. */
static double varint_bits(const plan_model *weights) {
    double bytes = weights->bytes / weights->parameters + 1;
    for (int bits = 7; bits < 35; bits += 7)
        bytes += pow(1 - weights->share_changed, ldexp(1, bits) - 1);
    return 8 * bytes;
}

/* Bits per change. Beyond the measured shares, they rise linearly to those of an anchor. */
static double adaptive_bits(const plan_model *weights) {
    if (weights->adaptive_bits > 0)
        return weights->adaptive_bits;
    double anchor_bits = 8 * ANCHOR_SHARE * weights->bytes / weights->parameters;
    double beyond = (weights->share_changed - MOST_MEASURED_SHARE) / (1 - MOST_MEASURED_SHARE);
    return ADAPTIVE_BITS + fmax(0, beyond) * (anchor_bits - ADAPTIVE_BITS);
}

static plan_costs unquantized_costs(const plan_model *weights, plan_encoding encoding) {
    if (encoding == PLAN_RAW)
        return (plan_costs){.delta_bytes = weights->bytes, .anchor_bytes = weights->bytes};
    double bits = encoding == PLAN_VARINT ? varint_bits(weights) : adaptive_bits(weights);
    double drafted = fmin(weights->share_changed, DRAFTED_SHARE), gb = weights->bytes / 1e9;
    double staging =
        DRAFTED_STAGING_PACE * drafted + STAGING_PACE * (weights->share_changed - drafted);
    return (plan_costs){
        .delta_bytes = fmax(1, weights->parameters * weights->share_changed * bits / 8),
        .anchor_bytes = ANCHOR_SHARE * weights->bytes,
        .encode_seconds = seconds_at(encoding_pace, weights),
        .decode_seconds = seconds_at(decoding_pace, weights) + DRAFTING_PACE * drafted * gb,
        .stage_seconds = fmin(staging, decoding_pace.most) * gb,
        .anchor_decode_seconds = decoding_pace.most * gb,
        .anchor_encode_seconds = encoding_pace.most * gb,
        .strong_hash_seconds = STRONG_HASH_PACE * gb};
}

double plan_served_bytes(const plan_model *weights) {
    return weights->bytes * (1 - weights->quantized_share / 2);
}

/* The codec's times stay those of bf16, since it classifies as many elements. */
plan_costs plan_costs_of(const plan_model *weights, plan_encoding encoding) {
    plan_costs costs = unquantized_costs(weights, encoding);
    if (weights->format == PLAN_UNQUANTIZED)
        return costs;
    const double share = weights->quantized_share, served = plan_served_bytes(weights);
    if (encoding == PLAN_RAW)
        return (plan_costs){.delta_bytes = served, .anchor_bytes = served};
    const plan_model codes = {.parameters = weights->parameters,
                              .bytes = weights->parameters,
                              .share_changed =
                                  weights->share_changed * formats[weights->format].changes};
    const double if_all_were = encoding == PLAN_VARINT
                                   ? unquantized_costs(&codes, encoding).delta_bytes
                                   : costs.delta_bytes * formats[weights->format].delta;
    costs.delta_bytes = fmax(1, (1 - share) * costs.delta_bytes + share * if_all_were);
    costs.anchor_bytes *= 1 - share + share * formats[weights->format].anchor;
    return costs;
}
