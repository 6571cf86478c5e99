#include "base/hash.h"

#include "base/cpu.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

hash128 hash_bytes(const void *data, size_t size, uint64_t seed) {
#if defined(__x86_64__)
    if (isa_active() == ISA_AVX512)
        return hash_bytes_avx512(data, size, seed);
    if (isa_active() >= ISA_AVX2_NO_PDEP)
        return hash_bytes_avx2(data, size, seed);
#endif
    XXH128_hash_t hash = XXH3_128bits_withSeed(data, size, seed);
    return (hash128)hash.high64 << 64 | hash.low64;
}
