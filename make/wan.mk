# make bench-wan                 delivery over an emulated WAN, against its targets
# make soak-versions             10,000 versions through random kills and partitions
# Both need root, for network namespaces, and take ARGS=--help.

.PHONY: wan-lab bench-wan soak soak-versions

wan-lab: $(VENV)/demo-installed
	@$(INSTALL) $(BUILD_PACKAGES) iproute2 util-linux
	@$(call build,build/bench,-DSPARROW_BENCH=ON, \
		sparrow_cli wan_line wan_publisher wan_follower wan_fetcher) >&2

bench-wan: wan-lab
	@$(INSTALL) iperf3 nginx-light
	@PYTHONPATH=bench/codec $(PYTHON) bench/wan/run.py $(ARGS)

soak-versions: wan-lab
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) tests/soak/versions.py $(ARGS)

soak: soak-versions
