#include "synthetic.h"

#include "checkpoint/digest.h"
#include "testing.h"

#include <math.h>
#include <stdlib.h>

/* Four uniform numbers add up to nearly a normal one. */
static double bell(seeded *random) {
    uint64_t bits = seeded_next(random), sum = 0;
    for (unsigned i = 0; i < 4; i++)
        sum += bits >> 16 * i & 0xFFFF;
    return ((double)sum + (double)(bits >> 8) * 0x1p-56 - 131070.5) / 37837;
}

/* FP8 weights are stored scaled up, or most would be subnormal. */
static double spread_of(const dtype *type) {
    return type->width == 1 ? 5 : 0.02;
}

/* Rounds to nearest, and flushes to zero what is below the smallest normal value. */
static uint64_t round_to(const dtype *type, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    const unsigned dropped = 52U - type->exponent_shift;
    const uint64_t rebias = (uint64_t)(1024 - (1 << (type->exponent_bits - 1))) << 52;
    uint64_t magnitude = max_u64(bits & INT64_MAX, rebias) - rebias;
    uint64_t rounded = (magnitude + ((uint64_t)1 << (dropped - 1))) >> dropped;
    return bits >> 63 << (type->exponent_shift + type->exponent_bits) | rounded;
}

static void move_masters(synthetic *s, size_t index, double distance) {
    const tensor_info *tensor = &s->weights.manifest.tensors[index];
    for (size_t i = 0; i < tensor_length(tensor); i++) {
        s->masters[index][i] += distance * bell(&s->random);
        uint64_t bits = round_to(tensor->type, s->masters[index][i]);
        WITH_CONSTANT_WIDTH(tensor->type->width,
                            element_store(s->weights.places[index].memory, i, WIDTH, bits));
    }
}

void synthetic_open(synthetic *s, const synthetic_tensor *tensors, size_t count, uint64_t seed) {
    manifest m = {0};
    assert_ok(manifest_add_shard(&m, DEFAULT_SHARD, "{\"format\":\"pt\"}", &test_error));
    for (const synthetic_tensor *t = tensors; t < tensors + count; t++)
        assert_ok(manifest_add_tensor(&m, t->name, dtype_named(t->dtype), &t->elements, 1, 0,
                                      &test_error));
    assert_ok(manifest_seal(&m, &test_error));
    *s = (synthetic){.masters = (double **)calloc(count + 1, sizeof(double *)), .random = {seed}};
    assert_ok(model_allocate(&s->weights, &m, NULL, &test_error));
    for (size_t i = 0; i < count; i++) {
        const tensor_info *tensor = &s->weights.manifest.tensors[i];
        if (tensor->type->exponent_bits) {
            s->masters[i] = calloc(tensor_length(tensor) + 1, sizeof(double));
            move_masters(s, i, spread_of(tensor->type));
        } else {
            seeded_fill(&s->random, s->weights.places[i].memory, tensor->bytes);
        }
    }
}

void synthetic_open_small(synthetic *s, uint64_t seed) {
    static const synthetic_tensor tensors[] = {
        {"embed.weight", "BF16", 200000}, {"layer.bias", "F32", 1000},
        {"layer.empty", "BF16", 0},       {"layer.experts", "F8_E4M3", 30000},
        {"layer.weight", "BF16", 70001},  {"positions", "I64", 512},
    };
    static const uint8_t config[] = "{\"model_type\": \"synthetic\"}\n";
    synthetic_open(s, tensors, COUNT_OF(tensors), seed);
    assert_ok(manifest_add_file(&s->weights.manifest, "config.json",
                                (slice){config, sizeof config - 1}, &test_error));
}

void synthetic_open_bf16(synthetic *s, uint64_t elements, uint64_t seed) {
    synthetic_open(s, &(synthetic_tensor){"weight", "BF16", elements}, 1, seed);
}

void synthetic_step(synthetic *s, double share) {
    for (size_t i = 0; share > 0 && i < s->weights.manifest.tensor_count; i++) {
        const tensor_info *tensor = &s->weights.manifest.tensors[i];
        const dtype *type = tensor->type;
        uint8_t *data = s->weights.places[i].memory;
        if (share >= 1)
            seeded_fill(&s->random, data, tensor->bytes);
        else if (s->masters[i])
            move_masters(s, i, ldexp(0.15 * share * spread_of(type), -type->exponent_shift));
        else
            for (size_t at = 0; at < tensor->bytes; at += type->width)
                if (seeded_fraction(&s->random) < share)
                    data[at + seeded_below(&s->random, type->width)] ^=
                        (uint8_t)(1U << seeded_below(&s->random, 8));
    }
}

void synthetic_close(synthetic *s) {
    for (size_t i = 0; i < s->weights.manifest.tensor_count; i++)
        free(s->masters[i]);
    free((void *)s->masters);
    model_free(&s->weights);
}

/* Never NULL, even for an empty tensor. */
static const uint8_t *contents_of(const model *weights, size_t index, buffer *scratch) {
    const tensor_info *tensor = &weights->manifest.tensors[index];
    const uint8_t *data;
    buffer_clear(scratch);
    assert_ok(model_view(weights, tensor, 0, tensor->bytes, buffer_extend(scratch, tensor->bytes),
                         &data, &test_error));
    return data;
}

void clone_model(model *out, const model *from) {
    manifest m;
    buffer scratch = {0};
    assert_ok(manifest_copy(&m, &from->manifest, &test_error));
    assert_ok(model_allocate(out, &m, NULL, &test_error));
    for (size_t i = 0; i < out->manifest.tensor_count; i++)
        memcpy(out->places[i].memory, contents_of(from, i, &scratch),
               out->manifest.tensors[i].bytes);
    buffer_free(&scratch);
}

spw_digest digest_of(const model *weights) {
    pool *workers;
    spw_digest digest;
    assert_ok(pool_open(1, &workers, &test_error));
    assert_ok(digest_model(weights, workers, NULL, &digest, &test_error));
    pool_close(workers);
    return digest;
}

void assert_same_weights(const model *a, const model *b) {
    buffer ours = {0}, theirs = {0};
    assert_int_equal(a->manifest.tensor_count, b->manifest.tensor_count);
    for (size_t i = 0; i < a->manifest.tensor_count; i++) {
        const tensor_info *tensor = &a->manifest.tensors[i];
        if (!manifest_tensor_like(&b->manifest, tensor) ||
            memcmp(contents_of(a, i, &ours), contents_of(b, i, &theirs), tensor->bytes) != 0)
            fail_msg("tensor \"%s\" (%s, %zu bytes) differs", tensor->name, tensor->type->name,
                     (size_t)tensor->bytes);
    }
    buffer_free(&ours);
    buffer_free(&theirs);
}
