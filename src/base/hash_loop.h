/* The body of each instruction set's hash. */
#pragma once

#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

/* Hashing this much takes about as long as the lines that are fetched before it take to come. */
#define STRETCH_BYTES 4096
#define STRETCH_LINES 16

static inline hash128 hash_with_lookahead(const uint8_t *data, size_t size, uint64_t seed,
                                          lookahead *ahead) {
    XXH128_hash_t hash;
    if (ahead && ahead->at < ahead->end) {
        XXH3_state_t state;
        XXH3_INITSTATE(&state);
        XXH3_128bits_reset_withSeed(&state, seed);
        for (size_t at = 0; at < size; at += STRETCH_BYTES) {
            if (ahead->base == ahead->next)
                lookahead_fetch(ahead, STRETCH_LINES, false);
            else
                lookahead_fetch(ahead, STRETCH_LINES / 2, true);
            XXH3_128bits_update(&state, data + at, min_u64(STRETCH_BYTES, size - at));
        }
        hash = XXH3_128bits_digest(&state);
    } else {
        hash = XXH3_128bits_withSeed(data, size, seed);
    }
    return (hash128)hash.high64 << 64 | hash.low64;
}
