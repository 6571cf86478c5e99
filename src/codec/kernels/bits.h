/* Bit streams, lowest bit first, and the one integer code that blocks use. */
#pragma once

#include "base/bytes.h"

/* Writers and readers may touch up to this many bytes past the end of their stream. */
#define BITS_SLACK 32

/* Quotients from here on continue in Elias gamma, so that an outlier costs its logarithm. */
#define UNARY_LIMIT 8

static inline unsigned bit_length(uint64_t value) {
    return value ? 64 - (unsigned)__builtin_clzll(value) : 0;
}

/* Branch-free, so the result for zero is 63 or 64, depending on the instruction set. */
ALWAYS_INLINE unsigned trailing_zeros(uint64_t value) {
#ifdef __BMI__
    return (unsigned)__builtin_ia32_tzcnt_u64(value);
#else
    return (unsigned)__builtin_ctzll(value | (uint64_t)1 << 63);
#endif
}

/* A writer that reaches `limit` stops advancing, and its output must be discarded. */
typedef struct {
    uint8_t *at, *limit;
    uint64_t pending;
    unsigned pending_count;
} bit_writer;

/* At most 56 bits, with no look at the limit. */
ALWAYS_INLINE void bits_put_unchecked(bit_writer *out, uint64_t bits, unsigned count) {
    out->pending |= bits << out->pending_count;
    out->pending_count += count;
    element_store(out->at, 0, 8, out->pending);
    out->at += out->pending_count / 8;
    out->pending >>= out->pending_count & ~7U;
    out->pending_count %= 8;
}

/* At most 56 bits. */
ALWAYS_INLINE void bits_put(bit_writer *out, uint64_t bits, unsigned count) {
    bits_put_unchecked(out, bits, count);
    out->at = out->at < out->limit ? out->at : out->limit;
}

/* Pads the stream that began at `start`, and returns its size, or SIZE_MAX if it did not fit. */
static inline size_t bits_finish(bit_writer *out, const uint8_t *start) {
    if (out->at == out->limit)
        return SIZE_MAX;
    element_store(out->at, 0, 1, out->pending);
    return (size_t)(out->at - start) + (out->pending_count > 0);
}

/* What follows a quotient's zeros: a one, then the remainder. */
ALWAYS_INLINE uint64_t rice_tail(uint32_t value, unsigned k) {
    return 2 * (value & (((uint64_t)1 << k) - 1)) + 1;
}

/* A Rice code: the quotient by 2^k in unary, then the remainder. */
ALWAYS_INLINE void bits_put_rice(bit_writer *out, uint32_t value, unsigned k) {
    uint64_t quotient = value >> k, remainder = value & (((uint64_t)1 << k) - 1);
    if (__builtin_expect(quotient < UNARY_LIMIT, 1)) {
        bits_put(out, rice_tail(value, k) << quotient, (unsigned)quotient + 1 + k);
        return;
    }
    uint64_t excess = quotient - (UNARY_LIMIT - 1);
    unsigned extra = bit_length(excess / 2);
    bits_put(out, (uint64_t)1 << (UNARY_LIMIT + extra), UNARY_LIMIT + extra + 1);
    bits_put(out, excess ^ (uint64_t)1 << extra, extra);
    bits_put(out, remainder, k);
}

/* A reader that passes `limit` or meets an invalid code stays at `limit` + 1, to mark failure. */
typedef struct {
    const uint8_t *data;
    uint64_t position, limit;
} bit_reader;

static inline bool bits_failed(const bit_reader *in) {
    return in->position > in->limit;
}

/* Whether only padding is left. */
static inline bool bits_ended(const bit_reader *in) {
    return !bits_failed(in) && in->limit - in->position < 8;
}

static inline void bits_fail(bit_reader *in) {
    in->position = in->limit + 1;
}

/* At least the next 57 bits. */
ALWAYS_INLINE uint64_t bits_peek(const bit_reader *in) {
    return element_load(in->data + in->position / 8, 0, 8) >> in->position % 8;
}

ALWAYS_INLINE void bits_skip(bit_reader *in, uint64_t count) {
    in->position += count;
    if (__builtin_expect(bits_failed(in), 0))
        bits_fail(in);
}

/* At most 32 bits. */
ALWAYS_INLINE uint32_t bits_get(bit_reader *in, unsigned count) {
    uint64_t bits = bits_peek(in) & (((uint64_t)1 << count) - 1);
    bits_skip(in, count);
    return (uint32_t)bits;
}

ALWAYS_INLINE uint32_t bits_get_rice(bit_reader *in, unsigned k) {
    uint64_t bits = bits_peek(in);
    if (__builtin_expect(bits % (1U << UNARY_LIMIT) != 0, 1)) {
        unsigned quotient = (unsigned)__builtin_ctzll(bits);
        uint64_t value =
            (uint64_t)quotient << k | (bits >> 1 >> quotient & (((uint64_t)1 << k) - 1));
        bits_skip(in, quotient + 1 + k);
        return (uint32_t)value;
    }
    unsigned extra = (unsigned)__builtin_ctzll(bits | (uint64_t)1 << 63) - UNARY_LIMIT;
    if (extra >= 32) {
        bits_fail(in);
        return 0;
    }
    bits_skip(in, UNARY_LIMIT + extra + 1);
    uint32_t quotient = (1U << extra | bits_get(in, extra)) + (UNARY_LIMIT - 1);
    return quotient << k | bits_get(in, k);
}
