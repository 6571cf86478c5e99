/* Codes a list of integers whose length the decoder already knows.
 *
 * Normally each gets a Rice code. That costs at least a bit, so a list of mostly zeros is coded as
 * its runs of zeros and the values between them. A "steady" list, with mostly one other value, as
 * after AdamW's first step, is XORed with that value and then coded in the same way. */
#pragma once

#include "base/lookahead.h"
#include "codec/kernels/bits.h"

#define MAX_RICE_PARAMETER 31
/* A list's Rice parameter is itself Rice-coded, with this parameter. */
#define PARAMETER_PARAMETER 2
/* Written instead of a Rice parameter, this marks a steady list. */
#define STEADY_LIST (MAX_RICE_PARAMETER + 1)
#define LEAST_STEADY_COUNT 12
#define QUICK_CODES 4

/* The best Rice parameter for geometric values with this sum: it steps up near a mean of
 * 2.08 * 2^k - 0.5. */
static inline unsigned parameter_for(uint64_t sum, uint64_t count) {
    return (unsigned)min_u64(bit_length((50 * sum + 25 * count) / (104 * count)),
                             MAX_RICE_PARAMETER);
}

/* Outliers are cheap to code but would raise the mean, so values are clipped and the parameter
 * chosen again until it stops falling. */
static inline unsigned choose_parameter(const uint32_t *values, size_t count, uint64_t sum) {
    for (unsigned k = parameter_for(sum, count);;) {
        uint32_t clip = (uint32_t)min_u64((uint64_t)(UNARY_LIMIT + 4) << k, UINT32_MAX);
        sum = 0;
        for (size_t i = 0; i < count; i++)
            sum += values[i] < clip ? values[i] : clip;
        unsigned clipped = parameter_for(sum, count);
        if (clipped >= k)
            return k;
        k = clipped;
    }
}

static inline void put_values(bit_writer *shared, const uint32_t *values, size_t count,
                              unsigned k) {
    bit_writer out = *shared; /* a copy stays in registers */
    size_t i = 0;
    /* Two short codes make one write. */
    for (; 2 * (UNARY_LIMIT + k) <= 56 && i + 2 <= count; i += 2) {
        unsigned first = values[i] >> k, second = values[i + 1] >> k;
        if (__builtin_expect((first | second) >= UNARY_LIMIT, 0)) {
            bits_put_rice(&out, values[i], k);
            bits_put_rice(&out, values[i + 1], k);
            continue;
        }
        uint64_t pair = rice_tail(values[i + 1], k) << (second + k + 1) | rice_tail(values[i], k);
        bits_put(&out, pair << first, first + second + 2 * (k + 1));
    }
    for (; i < count; i++)
        bits_put_rice(&out, values[i], k);
    *shared = out;
}

/* For up to 32 values. Compilers vectorise the loop of fixed length. */
ALWAYS_INLINE uint32_t nonzero_bits(const uint32_t *values, size_t count) {
    uint32_t bits = 0;
    if (count >= 32)
        for (unsigned i = 0; i < 32; i++)
            bits |= (uint32_t)(values[i] != 0) << i;
    else
        for (unsigned i = 0; i < count; i++)
            bits |= (uint32_t)(values[i] != 0) << i;
    return bits;
}

static inline void put_sparse(bit_writer *out, const uint32_t *values, size_t count, size_t nonzero,
                              uint64_t sum, uint32_t *spare) {
    bits_put_rice(out, (uint32_t)nonzero, 0);
    if (nonzero == 0)
        return;
    uint32_t *runs = spare, *rest = spare + nonzero;
    for (size_t at = 0, found = 0, after = 0; found < nonzero; at += 32) {
        for (uint32_t bits = nonzero_bits(values + at, count - at); bits; bits &= bits - 1) {
            size_t i = at + (size_t)__builtin_ctz(bits);
            runs[found] = (uint32_t)(i - after);
            rest[found++] = values[i] - 1;
            after = i + 1;
        }
    }
    unsigned k = choose_parameter(rest, nonzero, sum - nonzero);
    unsigned run_k = parameter_for(count - nonzero, nonzero);
    bits_put_rice(out, k, 0);
    bit_writer local = *out;
    for (size_t i = 0; i < nonzero; i++) {
        bits_put_rice(&local, runs[i], run_k);
        bits_put_rice(&local, rest[i], k);
    }
    *out = local;
}

/* The sum and the nonzero count of the values, once each is XORed with `usual`. */
typedef struct {
    uint64_t sum;
    uint32_t nonzero;
} list_totals;

ALWAYS_INLINE list_totals total_up(const uint32_t *values, size_t count, uint32_t usual) {
    list_totals totals = {0};
    for (size_t i = 0; i < count; i++) {
        totals.sum += values[i] ^ usual;
        totals.nonzero += values[i] != usual;
    }
    return totals;
}

static inline bool is_sparse(list_totals totals, size_t count) {
    return totals.nonzero == 0 || (size_t)totals.nonzero * 3 < count;
}

/* False, with nothing written, if the list is not steady. Three samples rule out most lists. */
static inline bool put_if_steady(bit_writer *out, uint32_t *values, size_t count, uint32_t *spare) {
    uint32_t first = values[0], middle = values[count / 2], last = values[count - 1];
    uint32_t usual = first == last ? first : middle;
    if (count < LEAST_STEADY_COUNT || usual == 0 || (usual != first && usual != last))
        return false;
    list_totals totals = total_up(values, count, usual);
    if (!is_sparse(totals, count))
        return false;
    for (size_t i = 0; i < count; i++)
        values[i] ^= usual;
    bits_put_rice(out, STEADY_LIST, PARAMETER_PARAMETER);
    bits_put_rice(out, usual, PARAMETER_PARAMETER);
    put_sparse(out, values, count, totals.nonzero, totals.sum, spare);
    return true;
}

/* May overwrite `values`. `spare` is scratch space for `count` values. */
static inline void list_put(bit_writer *out, uint32_t *values, size_t count, uint32_t *spare) {
    const list_totals totals = total_up(values, count, 0);
    bits_put(out, is_sparse(totals, count), 1);
    if (is_sparse(totals, count)) {
        put_sparse(out, values, count, totals.nonzero, totals.sum, spare);
        return;
    }
    if (put_if_steady(out, values, count, spare))
        return;
    unsigned k = choose_parameter(values, count, totals.sum);
    bits_put_rice(out, k, PARAMETER_PARAMETER);
    put_values(out, values, count, k);
}

static inline unsigned get_parameter(bit_reader *in, unsigned k, unsigned most) {
    uint32_t parameter = bits_get_rice(in, k);
    if (parameter <= most)
        return parameter;
    bits_fail(in);
    return 0;
}

static inline void get_sparse(bit_reader *shared, uint32_t *values, size_t count) {
    bit_reader in = *shared;
    memset(values, 0, count * sizeof *values);
    size_t nonzero = bits_get_rice(&in, 0);
    if (nonzero > count) {
        bits_fail(&in);
    } else if (nonzero) {
        unsigned k = get_parameter(&in, 0, MAX_RICE_PARAMETER),
                 run_k = parameter_for(count - nonzero, nonzero);
        for (size_t at = 0; nonzero--; at++) {
            at += bits_get_rice(&in, run_k);
            if (at >= count) {
                bits_fail(&in);
                break;
            }
            values[at] = bits_get_rice(&in, k) + 1;
        }
    }
    *shared = in;
}

/* Decodes several codes from one load, since the load is most of a code's latency. False, with
 * nothing consumed, if a code has a long quotient or the codes do not all fit in the load. */
ALWAYS_INLINE bool get_quickly(bit_reader *in, uint32_t *values, unsigned k) {
    uint64_t bits = bits_peek(in);
    unsigned length = QUICK_CODES * (k + 1), quotients = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < QUICK_CODES; i++) {
        unsigned quotient = trailing_zeros(bits);
        uint64_t remainder = bits >> 1 >> quotient % 64 & (((uint64_t)1 << k) - 1);
        values[i] = quotient << k | (uint32_t)remainder;
        bits = bits >> (k + 1) >> quotient % 64;
        length += quotient;
        quotients |= quotient;
    }
    if (__builtin_expect(quotients >= UNARY_LIMIT || length > 57, 0))
        return false;
    bits_skip(in, length);
    return true;
}

static inline void list_get(bit_reader *shared, uint32_t *values, size_t count,
                            lookahead *shared_ahead) {
    if (bits_get(shared, 1)) {
        get_sparse(shared, values, count);
        return;
    }
    unsigned k = get_parameter(shared, PARAMETER_PARAMETER, STEADY_LIST);
    if (k == STEADY_LIST) {
        uint32_t usual = bits_get_rice(shared, PARAMETER_PARAMETER);
        get_sparse(shared, values, count);
        for (size_t i = 0; i < count; i++)
            values[i] ^= usual;
        return;
    }
    bit_reader in = *shared;
    lookahead ahead = *shared_ahead;
    for (size_t i = 0; i < count;) {
        lookahead_fetch(&ahead, QUICK_CODES / 2, false);
        if (i + QUICK_CODES <= count && get_quickly(&in, values + i, k))
            i += QUICK_CODES;
        else
            values[i++] = bits_get_rice(&in, k);
    }
    *shared = in;
    *shared_ahead = ahead;
}
