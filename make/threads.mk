# make test-threads   runs the C tests of the hub and its clients under ThreadSanitizer

THREADED_TESTS := $(basename $(notdir $(wildcard tests/c/client/*.c tests/c/hub/*.c)))

.PHONY: test-threads

# ThreadSanitizer cannot map its memory under the widest address randomisation of newer kernels.
test-threads:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev
	@$(call build,build/threads,-DSPARROW_TESTS=ON -DSPARROW_SANITIZE=thread \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1,$(THREADED_TESTS))
	$$(setarch -R true 2>/dev/null && echo setarch -R) ctest --test-dir build/threads -j $(JOBS) \
		-R '^($(subst $() ,|,$(THREADED_TESTS)))$$' --output-on-failure --no-tests=error
