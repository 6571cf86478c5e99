/* The bits of one class's changes: the gaps between their ranks, their signs, and their sizes. */
#pragma once

#include "codec/kernels/kernel.h"
#include "codec/kernels/list.h"

/* Signs go CLASS_SLACK at a time, in loops of a fixed length that compilers vectorise. */
_Static_assert(CLASS_SLACK == 32, "signs are gathered in a uint32_t");

static void put_class(bit_writer *out, uint32_t *restrict gaps, uint32_t *restrict differences,
                      size_t count, uint32_t *restrict spare) {
    list_put(out, gaps, count, spare);

    for (size_t at = 0; at < count; at += CLASS_SLACK) {
        unsigned run = (unsigned)min_u64(CLASS_SLACK, count - at);
        uint32_t signs = 0;
        for (unsigned i = 0; i < CLASS_SLACK; i++)
            signs |= differences[at + i] >> 31 << i;
        bits_put(out, signs & (((uint64_t)1 << run) - 1), run);
    }
    for (size_t i = 0; i < count; i++)
        differences[i] = difference_size((int32_t)differences[i]);
    list_put(out, differences, count, spare);
}

static uint64_t get_class(bit_reader *in, uint32_t *restrict ranks, uint32_t *restrict differences,
                          size_t count, lookahead *ahead) {
    list_get(in, ranks, count, ahead);
    uint64_t after = 0;
    for (size_t i = 0; i < count; i++) {
        after += (uint64_t)ranks[i] + 1;
        ranks[i] = (uint32_t)after - 1;
    }

    bit_reader signs = *in;
    bits_skip(in, count);
    list_get(in, differences, count, ahead);
    for (size_t at = 0; at < count; at += CLASS_SLACK) {
        uint32_t negative = bits_get(&signs, (unsigned)min_u64(CLASS_SLACK, count - at));
        uint32_t *run = differences + at;
        for (unsigned i = 0; i < CLASS_SLACK; i++)
            run[i] = negative >> i & 1 ? ~run[i] : run[i] + 1;
    }
    return after;
}
