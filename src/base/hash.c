#include "base/cpu.h"
#include "base/hash_loop.h"

hash128 hash_bytes_and_fetch(const void *data, size_t size, uint64_t seed, lookahead *ahead) {
#if defined(__x86_64__)
    if (isa_active() == ISA_AVX512)
        return hash_bytes_avx512(data, size, seed, ahead);
    if (isa_active() >= ISA_AVX2_NO_PDEP)
        return hash_bytes_avx2(data, size, seed, ahead);
#endif
    return hash_with_lookahead(data, size, seed, ahead);
}

hash128 hash_bytes(const void *data, size_t size, uint64_t seed) {
    return hash_bytes_and_fetch(data, size, seed, NULL);
}
