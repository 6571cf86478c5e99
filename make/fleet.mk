# make bench-fleet    every policy on simulated fleets, then the ledger alone, then bench-hub
# make bench-hub      a real hub with 1,000 actors
# make soak           the next two, and the soaks of wan.mk
# make soak-ledger    the simulation, on many more seeds
# make soak-jobs      real processes, killed and paused at random; ARGS="--seed N --seconds S"

.PHONY: bench-fleet bench-simulated bench-hub soak soak-ledger soak-jobs

LEDGER_SEEDS ?= 100000

bench-fleet: bench-simulated bench-hub

bench-simulated:
	@$(INSTALL) $(BUILD_PACKAGES)
	@$(call build,build/bench,-DSPARROW_BENCH=ON,bench_fleet bench_ledger) >&2
	@build/bench/bench/fleet/bench_fleet
	@build/bench/bench/fleet/bench_ledger

bench-hub:
	@$(INSTALL) $(BUILD_PACKAGES)
	@$(call build,build/bench,-DSPARROW_BENCH=ON,bench_hub sparrow_cli) >&2
	@build/bench/bench/fleet/bench_hub build/bench/sparrow build/bench

soak: soak-ledger soak-jobs

soak-ledger:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev
	@$(call build,build/checked,$(CHECKED),test_sim)
	build/checked/tests/c/test_sim $(LEDGER_SEEDS)

soak-jobs:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev python3
	@$(call build,build/checked,$(CHECKED),sparrow_cli example_actor job_trainer)
	python3 tests/soak/jobs.py build/checked $(ARGS)
