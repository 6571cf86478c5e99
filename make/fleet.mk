.PHONY: bench-fleet soak-ledger

LEDGER_SEEDS ?= 100000

bench-fleet:
	@$(INSTALL) $(BUILD_PACKAGES)
	@$(call build,build/bench,-DSPARROW_BENCH=ON,bench_fleet bench_ledger)
	@build/bench/bench/fleet/bench_fleet
	@build/bench/bench/fleet/bench_ledger

soak-ledger:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev
	@$(call build,build/checked,-DSPARROW_TESTS=ON -DSPARROW_BENCH=ON -DSPARROW_WERROR=ON,test_sim)
	build/checked/tests/c/test_sim $(LEDGER_SEEDS)
