#include "codec/list.h"

#define MAX_RICE_PARAMETER 31
/* The parameter of the code that states a parameter. */
#define PARAMETER_PARAMETER 2

/* The best Rice parameter for geometric values with this sum: it steps up near a mean of
 * 2.08 * 2^k - 0.5. */
static unsigned parameter_for(uint64_t sum, uint64_t count) {
    return (unsigned)min_u64(bit_length((50 * sum + 25 * count) / (104 * count)),
                             MAX_RICE_PARAMETER);
}

/* Outliers are cheap to code but would drag the mean up, so the sum is clipped until the
 * parameter holds still. */
static unsigned choose_parameter(const uint32_t *values, size_t count, uint64_t sum) {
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

static void put_values(bit_writer *shared, const uint32_t *values, size_t count, unsigned k) {
    bit_writer out = *shared; /* a copy stays in registers */
    for (size_t i = 0; i < count; i++)
        bits_put_rice(&out, values[i], k);
    *shared = out;
}

static void put_sparse(bit_writer *out, const uint32_t *values, size_t count, size_t nonzero,
                       uint64_t sum, uint32_t *spare) {
    bits_put_rice(out, (uint32_t)nonzero, 0);
    if (nonzero == 0)
        return;
    uint32_t *runs = spare, *rest = spare + nonzero;
    for (size_t i = 0, found = 0; found < nonzero; i++) {
        runs[found] = (uint32_t)i;
        found += values[i] != 0;
    }
    for (size_t i = nonzero; i-- > 0;) {
        rest[i] = values[runs[i]] - 1;
        runs[i] -= i ? runs[i - 1] + 1 : 0;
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

void list_put(bit_writer *out, const uint32_t *values, size_t count, uint32_t *spare) {
    uint64_t sum = 0;
    uint32_t nonzero = 0;
    for (size_t i = 0; i < count; i++) {
        sum += values[i];
        nonzero += values[i] != 0;
    }
    bool sparse = nonzero == 0 || (size_t)nonzero * 3 < count;
    bits_put(out, sparse, 1);
    if (sparse) {
        put_sparse(out, values, count, nonzero, sum, spare);
        return;
    }
    unsigned k = choose_parameter(values, count, sum);
    bits_put_rice(out, k, PARAMETER_PARAMETER);
    put_values(out, values, count, k);
}

static unsigned get_parameter(bit_reader *in, unsigned k) {
    uint32_t parameter = bits_get_rice(in, k);
    if (parameter <= MAX_RICE_PARAMETER)
        return parameter;
    bits_fail(in);
    return 0;
}

static void get_sparse(bit_reader *shared, uint32_t *values, size_t count) {
    bit_reader in = *shared;
    memset(values, 0, count * sizeof *values);
    size_t nonzero = bits_get_rice(&in, 0);
    if (nonzero > count) {
        bits_fail(&in);
    } else if (nonzero) {
        unsigned k = get_parameter(&in, 0), run_k = parameter_for(count - nonzero, nonzero);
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

void list_get(bit_reader *shared, uint32_t *values, size_t count) {
    if (bits_get(shared, 1)) {
        get_sparse(shared, values, count);
        return;
    }
    unsigned k = get_parameter(shared, PARAMETER_PARAMETER);
    bit_reader in = *shared;
    for (size_t i = 0; i < count; i++)
        values[i] = bits_get_rice(&in, k);
    *shared = in;
}
