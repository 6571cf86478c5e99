/* Codes a list of integers whose length both sides know.
 *
 * Either each gets a Rice code or, since that costs at least a bit, a list of mostly zeros is
 * reduced to the runs of zeros and the values between them. */
#pragma once

#include "codec/bits.h"

/* `spare` has room for `count` values. */
void list_put(bit_writer *out, const uint32_t *values, size_t count, uint32_t *spare);

void list_get(bit_reader *in, uint32_t *values, size_t count);
