/* Small seeded models in RAM that change as trained ones do. Any failure fails the test. */
#pragma once

#include "checkpoint/model.h"
#include "seeded.h"

typedef struct {
    const char *name, *dtype;
    uint64_t elements;
} synthetic_tensor;

typedef struct {
    model weights;
    double **masters; /* what each float tensor is rounded from; NULL for other types */
    seeded random;
} synthetic;

void synthetic_open(synthetic *s, const synthetic_tensor *tensors, size_t count, uint64_t seed);

/* About 600 KB, mostly BF16, with other dtypes, an empty tensor and a config.json. */
void synthetic_open_small(synthetic *s, uint64_t seed);

/* One BF16 tensor. An encoder starts a new segment every 4 Mi elements. */
void synthetic_open_bf16(synthetic *s, uint64_t elements, uint64_t seed);

/* Moves every master a little and rounds it again, so that about `share` of the elements change
 * (fewer, from 5% up). Zero changes nothing, and one replaces everything with random bits. */
void synthetic_step(synthetic *s, double share);

void synthetic_close(synthetic *s);

/* `out` gets memory of its own: release it with model_free(). */
void clone_model(model *out, const model *from);

spw_digest digest_of(const model *weights);

/* Compares names, dtypes, shapes and contents. Either may be in files. */
void assert_same_weights(const model *a, const model *b);
