# make bench-fleet    every policy on simulated fleets, then the ledger alone, then bench-hub
# make bench-tails    every policy on long tails, and on 300 random scenarios; ARGS=--help
# make bench-singles  10,000 open jobs through run.generate() and a real hub
# make bench-hub      a real hub with 1,000 actors
# make soak           the next two, and the soaks of wan.mk
# make soak-ledger    the simulation, on many more seeds
# make soak-jobs      real processes, killed and paused at random; ARGS="--seed N --seconds S"

.PHONY: bench-tails bench-singles bench-fleet bench-simulated bench-hub soak soak-ledger soak-jobs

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

bench-tails:
	@$(INSTALL) $(BUILD_PACKAGES) python3
	@$(call build,build/bench,-DSPARROW_BENCH=ON,bench_shares) >&2
	@python3 bench/fleet/sweep.py build/bench/bench/fleet/bench_shares $(ARGS)

bench-singles: all $(VENV)/dev-installed
	@$(call build,build/bench,-DSPARROW_BENCH=ON,bench_sleeper) >&2
	@PYTHONPATH=tests/helpers $(PYTHON) bench/fleet/singles.py build/bench/bench/fleet/bench_sleeper

soak: soak-ledger soak-jobs

soak-ledger:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev
	@$(call build,build/checked,$(CHECKED),test_sim)
	build/checked/tests/c/test_sim $(LEDGER_SEEDS)

soak-jobs:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev python3
	@$(call build,build/checked,$(CHECKED),sparrow_cli example_actor job_trainer)
	python3 tests/soak/jobs.py build/checked $(ARGS)
