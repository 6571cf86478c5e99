/* Which instruction set the hot loops use. */
#pragma once

#include <stdbool.h>

typedef enum {
    ISA_PORTABLE,
    ISA_NEON,
    ISA_AVX2_NO_PDEP, /* AMD's Zen 1 and 2 run pdep in microcode */
    ISA_AVX2,
    ISA_AVX512, /* with its later byte and popcount instructions: Ice Lake and Zen 4 on */
    ISA_COUNT
} isa;

const char *isa_name(isa set);
bool isa_supported(isa set);

/* The best supported set, or the one named in $SPARROW_KERNEL if this processor supports it. */
isa isa_active(void);

/* For tests and benchmarks, while no other thread is in the library. */
void isa_activate(isa set);
