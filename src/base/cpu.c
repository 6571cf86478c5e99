#include "base/cpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static isa active;
static pthread_once_t detected = PTHREAD_ONCE_INIT;

const char *isa_name(isa set) {
    static const char *const names[ISA_COUNT] = {"portable", "neon", "avx2-no-pdep", "avx2",
                                                 "avx512"};
    return names[set];
}

bool isa_supported(isa set) {
#if defined(__x86_64__)
    if (set == ISA_AVX512)
        return isa_supported(ISA_AVX2) && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
               __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vpopcntdq");
    if (set == ISA_AVX2 || set == ISA_AVX2_NO_PDEP)
        return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
               __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("popcnt");
#elif defined(__aarch64__)
    if (set == ISA_NEON)
        return true;
#endif
    return set == ISA_PORTABLE;
}

static void detect(void) {
    for (isa set = ISA_PORTABLE; set < ISA_COUNT; set++)
        if (isa_supported(set))
            active = set;
#if defined(__x86_64__)
    if (active == ISA_AVX2 && __builtin_cpu_is("amdfam17h"))
        active = ISA_AVX2_NO_PDEP;
#endif
    const char *wanted = getenv("SPARROW_KERNEL");
    for (isa set = ISA_PORTABLE; wanted && set < ISA_COUNT; set++)
        if (isa_supported(set) && strcmp(wanted, isa_name(set)) == 0)
            active = set;
}

isa isa_active(void) {
    pthread_once(&detected, detect);
    return active;
}

void isa_activate(isa set) {
    pthread_once(&detected, detect);
    active = set;
}
