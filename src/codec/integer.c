/* Codes the changes to quantized weights, which have no exponent to tell where changes are likely.
 *
 * Most changes are rare and by one. But when a row's scale moves, nearly all of the row changes,
 * and by more. So the changes are cut into runs, and each run has its own parameters. */
#include "codec/encodings.h"

/* A run's count and parameters cost about as much as this many close changes save. */
#define LEAST_CROWD 12
/* Changes are close if their gap is this many times below the block's mean gap. */
#define CROWDING 16

static unsigned run_parameter(size_t left) {
    return bit_length(left / 4);
}

/* The end of the changes from `from` on that each lie within `reach` of the one before. */
static size_t end_of_crowd(const block_coder *coder, size_t from, uint32_t reach) {
    size_t end = from + 1;
    while (end < coder->changed && coder->positions[end] - coder->positions[end - 1] <= reach)
        end++;
    return end;
}

/* A run is one crowd, or all the changes before the next. */
static size_t end_of_run(const block_coder *coder, size_t from, uint32_t reach) {
    for (size_t at = from, end; at < coder->changed; at = end) {
        end = end_of_crowd(coder, at, reach);
        if (end - at >= LEAST_CROWD)
            return at == from ? end : at;
    }
    return coder->changed;
}

/* Crowds can hold most of a block's changes, so their gaps are left out of the mean. */
static uint32_t reach_of_crowds(const block_coder *coder, const block *b) {
    size_t apart = 1;
    const uint32_t mean = (uint32_t)(b->length / coder->changed);
    for (size_t i = 1; i < coder->changed; i++)
        apart += coder->positions[i] - coder->positions[i - 1] > mean / CROWDING;
    return (uint32_t)(b->length / apart / CROWDING);
}

size_t integer_encode(block_coder *coder, const block *b, const uint8_t *base, const uint8_t *next,
                      uint8_t *payload) {
    bit_writer out = {.at = payload, .limit = payload + block_bytes(b)};
    const uint32_t reach = reach_of_crowds(coder, b);
    uint32_t after = 0;
    for (size_t from = 0, end; from < coder->changed; from = end) {
        end = end_of_run(coder, from, reach);
        bits_put(&out, end < coder->changed, 1);
        if (end < coder->changed)
            bits_put_rice(&out, (uint32_t)(end - from - 1), run_parameter(coder->changed - from));
        for (size_t i = from; i < end; i++) {
            const uint32_t at = coder->positions[i];
            coder->class_ranks[i - from] = at - after;
            coder->class_differences[i - from] =
                (uint32_t)pattern_difference(base, next, at, b->tensor->type->width);
            after = at + 1;
        }
        coder->kernel->put_class(&out, coder->class_ranks, coder->class_differences, end - from,
                                 coder->spare);
    }
    return bits_finish(&out, payload);
}

/* Leaves the positions and the differences in the coder's lists for classes. */
static bool parse(block_coder *coder, const block *b) {
    bit_reader in = block_bits(coder, b);
    uint64_t after = 0;
    for (size_t from = 0, count; from < b->changed; from += count) {
        const size_t left = b->changed - from;
        count = bits_get(&in, 1) ? (size_t)bits_get_rice(&in, run_parameter(left)) + 1 : left;
        if (count > left || bits_failed(&in))
            return false;
        uint32_t *positions = coder->class_ranks + from;
        const uint64_t span = coder->kernel->get_class(
            &in, positions, coder->class_differences + from, count, &coder->index.ahead);
        if (span > b->length - after)
            return false;
        for (size_t i = 0; i < count; i++)
            positions[i] += (uint32_t)after;
        after += span;
    }
    return bits_ended(&in);
}

bool integer_decode(block_coder *coder, const block *b, uint8_t *data, range_hasher *hasher) {
    coder->index.ahead = lookahead_start(data, data, block_bytes(b));
    if (!parse(coder, b))
        return false;
    memcpy(coder->positions, coder->class_ranks, b->changed * sizeof *coder->positions);
    block_write_in_order(coder, b, data, coder->class_differences, NULL, hasher);
    return true;
}
