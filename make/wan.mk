# make bench-wan                 delivery over an emulated WAN, against its targets
# make soak-versions             10,000 versions through random kills and partitions
# make bench-joins               what a joiner costs the hub, its relay and a live follower
# make soak-joins                joins by every route, through random kills and a forging relay
# make soak-links                large jobs and results over thin, long links
# All need root, for network namespaces, and take ARGS=--help.

.PHONY: wan-lab bench-wan bench-joins soak soak-versions soak-joins soak-links

wan-lab: $(VENV)/demo-installed
	@$(INSTALL) $(BUILD_PACKAGES) iproute2 util-linux
	@$(call build,build/bench,-DSPARROW_BENCH=ON, \
		sparrow_cli wan_line wan_publisher wan_follower wan_fetcher wan_forger) >&2

bench-wan: wan-lab
	@$(INSTALL) iperf3 nginx-light
	@PYTHONPATH=bench/codec $(PYTHON) bench/wan/run.py $(ARGS)

bench-joins: wan-lab
	@PYTHONPATH=bench/codec $(PYTHON) bench/wan/joins.py $(ARGS)

soak-joins: wan-lab
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) tests/soak/joins.py $(ARGS)

soak-versions: wan-lab
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) tests/soak/versions.py $(ARGS)

soak-links:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev python3 iproute2 util-linux
	@$(call build,build/checked,$(CHECKED),sparrow_cli wan_line sized_jobs) >&2
	@SPARROW_BUILD=build/checked PYTHONPATH=bench/wan python3 tests/soak/links.py $(ARGS)

soak: soak-versions soak-joins soak-links
