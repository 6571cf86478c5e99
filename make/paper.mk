# make bench-paper              both halves; redraws the tables and plots in docs/benchmarks/paper.md
# make bench-paper-simulated    the paper's evaluation at full size, by `sparrow plan`
# make bench-paper-emulated     the same in miniature, on real processes; needs root; ARGS=--help
# make bench-preemption         the 8B run in miniature, with actors that are killed; needs root
# make bench-tails-emulated     the default scheduler and the best baseline on long tails; needs root
# make bench-quantized          the 8B run at 30 Mbit/s in bf16, FP8 and INT8; needs root

.PHONY: bench-quantized bench-tails-emulated bench-paper bench-paper-simulated bench-paper-emulated bench-preemption paper-lab

bench-paper: WRITE := --write
bench-paper: bench-paper-simulated bench-paper-emulated

bench-paper-simulated: all $(VENV)/dev-installed
	@$(PYTHON) bench/paper/simulated.py $(WRITE)

paper-lab: $(VENV)/dev-installed
	@$(INSTALL) $(BUILD_PACKAGES) iproute2 util-linux
	@$(call build,build/bench,-DSPARROW_BENCH=ON, \
		sparrow_cli wan_line paper_hub paper_trainer paper_actor) >&2

bench-preemption: paper-lab
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) bench/paper/preemption.py $(ARGS)

bench-tails-emulated: paper-lab all
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) bench/paper/tails.py

bench-quantized: paper-lab
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) bench/paper/thin_link.py

bench-paper-emulated: paper-lab
	@PYTHONPATH=bench/wan:bench/codec $(PYTHON) bench/paper/emulated.py $(WRITE) $(ARGS)
