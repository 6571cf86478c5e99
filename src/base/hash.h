/* XXH3 hashing. It detects accidental damage, and is not cryptographic. */
#pragma once

#include "base/lookahead.h"

__extension__ typedef unsigned __int128 hash128;

hash128 hash_bytes(const void *data, size_t size, uint64_t seed);
/* The same hash, of bytes that are in the cache, while it fetches others. `ahead` may be NULL. */
hash128 hash_bytes_and_fetch(const void *data, size_t size, uint64_t seed, lookahead *ahead);

/* xxHash picks its instructions when compiled, so it is compiled again for AVX2 and AVX-512. */
hash128 hash_bytes_avx512(const void *data, size_t size, uint64_t seed, lookahead *ahead);
hash128 hash_bytes_avx2(const void *data, size_t size, uint64_t seed, lookahead *ahead);
