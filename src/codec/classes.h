/* The exponents at which a block's classes begin. */
#pragma once

#include "checkpoint/dtype.h"
#include "codec/kernels/kernel.h"

/* An element's class is the number of edges at or below its exponent. */
typedef struct {
    unsigned count; /* of classes: one more than the edges */
    uint8_t edges[CLASS_LIMIT - 1];
} class_edges;

/* Picks edges from the first `length` elements of a block and the changes among them. The block
 * is `scale` times as long. Only integers are used, so that every machine picks the same. */
class_edges classes_choose(const dtype *type, const uint8_t *base, const uint8_t *next,
                           size_t length, const uint32_t *positions, size_t changed, size_t scale);

classifier classes_sorter(const class_edges *classes, const dtype *type);

void classes_put(bit_writer *out, const class_edges *classes);
class_edges classes_get(bit_reader *in);
