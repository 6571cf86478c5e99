#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

hash128 hash_bytes_avx512(const void *data, size_t size, uint64_t seed) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(data, size, seed);
    return (hash128)hash.high64 << 64 | hash.low64;
}
