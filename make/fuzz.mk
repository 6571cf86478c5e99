# make fuzz                               runs each target in tests/fuzz/ for ten minutes
# make fuzz FUZZ=delta FUZZ_SECONDS=60    runs one, for a minute
# The corpus grows in build/fuzz/corpus/. A failing input is saved in build/fuzz/: give its path to
# the target's program, in build/fuzz/tests/fuzz/, to run it again.

FUZZ ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_SECONDS ?= 600

.PHONY: fuzz
fuzz:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev clang libclang-rt-dev
	@$(call build,build/fuzz,-DCMAKE_C_COMPILER=clang -DSPARROW_FUZZ=ON \
		-DSPARROW_SANITIZE=$(SANITIZERS) -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O2, \
		$(addprefix fuzz_,$(FUZZ)))
	@set -e; for name in $(FUZZ); do \
		echo "Fuzzing $$name for $(FUZZ_SECONDS) s"; \
		corpus=build/fuzz/corpus/$$name; mkdir -p $$corpus; \
		FUZZ_SEEDS=$$corpus build/fuzz/tests/fuzz/fuzz_$$name $$corpus \
			-max_total_time=$(FUZZ_SECONDS) -max_len=8192 -timeout=30 -malloc_limit_mb=256 \
			-artifact_prefix=build/fuzz/$$name- -print_final_stats=1; \
	done
