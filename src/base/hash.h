/* XXH3 hashing. It detects accidental damage, and is not cryptographic. */
#pragma once

#include "base/bytes.h"

__extension__ typedef unsigned __int128 hash128;

hash128 hash_bytes(const void *data, size_t size, uint64_t seed);

/* xxHash picks its instructions when compiled, so it is compiled a second time for AVX2. */
hash128 hash_bytes_avx2(const void *data, size_t size, uint64_t seed);
