/* Two versions of a BF16 model in RAM, and copies of the older one to apply deltas to. */
#pragma once

#include "codec/replica.h"

#define MOST_THREADS 2

/* All are replicas, so that every contender works in the same kind of memory. */
typedef struct {
    replica base, next;
    replica followers[MOST_THREADS]; /* with one thread, and with two */
} pair;

/* A failure ends the benchmark: there is no figure to report after one. */
_Noreturn void die(const char *format, ...) PRINTF_LIKE(1);

/* `call` may pass `&err`. */
#define MUST(call)                                                                                 \
    do {                                                                                           \
        spw_error err;                                                                             \
        if ((call) != SPW_OK)                                                                      \
            die("%s", err.message);                                                                \
    } while (0)

/* Loads base.safetensors and next.safetensors. */
void pair_load(pair *versions, const char *folder);
void pair_close(pair *versions);

/* Dies unless `follower` holds exactly the newer version. */
void pair_verify(const pair *versions, const replica *follower, const char *contender_name);

/* Takes `follower` back to the older version, in the memory that it has. */
void pair_rewind(const pair *versions, replica *follower);

static inline const manifest *manifest_of(const replica *r) {
    return &r->weights.manifest;
}

static inline uint16_t *elements_of(const replica *r, size_t tensor) {
    return (uint16_t *)r->weights.places[tensor].memory;
}
