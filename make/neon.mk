# make test-neon   runs the NEON kernel on the kernel test's vectors, under qemu-user

NEON_SOURCES := tests/neon/main.c tests/c/helpers/kernel_vectors.c src/base/cpu.c src/checkpoint/dtype.c \
	$(filter-out %avx2.c %avx512.c,$(wildcard src/codec/kernels/*.c))

.PHONY: test-neon
test-neon:
	@$(INSTALL) gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
	@mkdir -p build/neon
	@aarch64-linux-gnu-gcc -std=gnu17 -O3 -Wall -Wextra -Wshadow -Werror -static -Iinclude -Isrc \
		$(NEON_SOURCES) -o build/neon/test_kernels
	qemu-aarch64 build/neon/test_kernels

# On Arm, the C tests run it natively.
ifneq ($(shell uname -m),aarch64)
test: test-neon
endif
