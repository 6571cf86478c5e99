#include "codec/kernels/kernel.h"

#include "base/cpu.h"

const kernel *kernel_active(void) {
    switch (isa_active()) {
#if defined(__x86_64__)
    case ISA_AVX512:
        return &kernel_avx512;
    case ISA_AVX2:
        return &kernel_avx2;
    case ISA_AVX2_NO_PDEP:
        return &kernel_avx2_no_pdep;
#elif defined(__aarch64__)
    case ISA_NEON:
        return &kernel_neon;
#endif
    default:
        return &kernel_portable;
    }
}
