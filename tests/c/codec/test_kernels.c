/* Every kernel that this processor runs. `make test-neon` gives Arm's the same vectors. */
#include "base/cpu.h"
#include "base/hash.h"
#include "kernel_vectors.h"
#include "seeded.h"
#include "testing.h"

#include <xxhash.h>

static void each_kernel_agrees_with_the_naive_model(void **state) {
    (void)state;
    for (isa set = ISA_PORTABLE; set < ISA_COUNT; set++) {
        if (!isa_supported(set)) {
            print_message("not run: this processor cannot run the kernel %s\n", isa_name(set));
            continue;
        }
        isa_activate(set);
        assert_int_equal(kernel_active() == &kernel_portable, set == ISA_PORTABLE);
        const char *fault = kernel_first_fault(kernel_active());
        if (fault)
            fail_msg("%s: %s", isa_name(set), fault);
    }
}

static void each_hash_agrees_with_the_xxhash_library(void **state) {
    (void)state;
    static uint8_t bytes[40000];
    seeded_fill(&(seeded){1}, bytes, sizeof bytes);
    for (isa set = ISA_PORTABLE; set < ISA_COUNT; set++) {
        if (!isa_supported(set))
            continue;
        isa_activate(set);
        for (size_t size = 0; size < sizeof bytes; size += size / 8 + 1) {
            XXH128_hash_t wanted = XXH3_128bits_withSeed(bytes + 1, size, size % 3);
            hash128 found = hash_bytes(bytes + 1, size, size % 3);
            assert_int_equal((uint64_t)found, wanted.low64);
            assert_int_equal((uint64_t)(found >> 64), wanted.high64);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kernel_agrees_with_the_naive_model),
        cmocka_unit_test(each_hash_agrees_with_the_xxhash_library),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
