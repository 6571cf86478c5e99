# make bench-learn                  trains real models through a hub, and shows that they learn
# make bench-learn ARGS=--help      how to pick parts

.PHONY: bench-learn

bench-learn: all $(VENV)/dev-installed
	@$(PYTHON) bench/learn/run.py $(ARGS)
