/* The loops of the dense encoding, for 16-bit weights and their exponents. */
#pragma once

#include "codec/kernels/kernel.h"

/* Words of any alignment. Compilers vectorise a loop over these, but not one that copies bytes. */
typedef uint16_t loose_word __attribute__((aligned(1), may_alias));

static void split_words(const uint8_t *data, size_t length, uint8_t *restrict low,
                        uint8_t *restrict high) {
    const loose_word *restrict words = (const loose_word *)data;
    for (size_t i = 0; i < length; i++) {
        low[i] = (uint8_t)(words[i] << 1 | words[i] >> 15);
        high[i] = (uint8_t)(words[i] >> 7);
    }
}

static byte_range range_of_bytes(const uint8_t *bytes, size_t length) {
    uint8_t below_lowest = UINT8_MAX, highest = 0;
    for (size_t i = 0; i < length; i++) {
        const uint8_t below = (uint8_t)(bytes[i] - 1);
        below_lowest = below < below_lowest ? below : below_lowest;
        highest = bytes[i] > highest ? bytes[i] : highest;
    }
    return (byte_range){below_lowest + 1U, highest};
}

ALWAYS_INLINE void put_entry(bit_writer *out, uint64_t entry) {
    bits_put(out, entry >> (64 - entry) % 64, (uint8_t)entry);
}

static void put_backwards(bit_writer *shared, const uint8_t *symbols, size_t left,
                          const code_tables *codes) {
    bit_writer out = *shared; /* a copy stays in registers */
    const uint64_t *pairs = codes->pairs;
    /* Eight codes nearly always make one write. The lengths lie below them, and are shifted out. */
    for (; left >= 8; left -= 8) {
        uint64_t bits = 0, sum = 0;
#pragma GCC unroll 4
        for (size_t i = 4; i-- > 0;) {
            const uint64_t entry = pairs[element_load(symbols + left - 8, i, 2)];
            bits = bits >> entry % 64 | entry;
            sum += entry;
        }
        if (__builtin_expect((uint8_t)sum <= 56, 1))
            bits_put_unchecked(&out, bits >> (64 - sum) % 64, (uint8_t)sum);
        else
            for (size_t i = 4; i-- > 0;)
                put_entry(&out, pairs[element_load(symbols + left - 8, i, 2)]);
    }
    while (left)
        put_entry(&out, codes->singles[symbols[--left]]);
    *shared = out;
}
