#include "base/hash_loop.h"

hash128 hash_bytes_avx512(const void *data, size_t size, uint64_t seed, lookahead *ahead) {
    return hash_with_lookahead(data, size, seed, ahead);
}
