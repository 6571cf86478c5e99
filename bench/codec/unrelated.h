/* Weights that have nothing to do with the base, for a delta's worst case. */
#pragma once

#include "pair.h"

typedef enum {
    RANDOM_BITS,
    FRESHLY_INITIALISED /* about normal, with the deviation that transformers starts from */
} unrelated_kind;

/* Overwrites the weights, the same way on every run, and updates their digest. */
void unrelated_fill(replica *r, unrelated_kind kind);
