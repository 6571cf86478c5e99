# make bench-codec                  every table of the codec's benchmark
# make bench-codec ARGS=--help      how to pick parts and cases

.PHONY: bench-codec

bench-codec: all $(VENV)/demo-installed
	@$(INSTALL) zstd time
	@$(call build,build/bench,-DSPARROW_BENCH=ON,bench_codec) >&2
	@$(PYTHON) bench/codec/run.py $(ARGS)
