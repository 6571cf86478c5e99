/* The kernel test for an emulated Arm processor, where cmocka is not at hand. */
#include "../c/helpers/kernel_vectors.h"
#include "base/cpu.h"

#include <stdio.h>

int main(void) {
    const char *fault = isa_active() == ISA_NEON && kernel_active() != &kernel_portable
                            ? kernel_first_fault(kernel_active())
                            : "it is not the active kernel";
    printf("neon: %s\n", fault ? fault : "agrees with the naive model");
    return fault != NULL;
}
