# make bench-learn                  trains real models through a hub, and shows that they learn
# make bench-learn ARGS=--help      how to pick parts
# make bench-train                  the update against TRL's and the first release's, slow rewards, the stall

.PHONY: bench-learn bench-train

bench-learn: all $(VENV)/dev-installed
	@$(PYTHON) bench/learn/run.py $(ARGS)

bench-train: all $(FRAMEWORKS)/installed $(RELEASE_FOLDER)/built
	@PYTHONPATH=python:tests/helpers $(FRAMEWORKS)/bin/python bench/train/update.py $(RELEASE_FOLDER) $(ARGS)
	@PYTHONPATH=tests/helpers $(PYTHON) bench/train/rewards.py
	@PYTHONPATH=python:tests/helpers $(FRAMEWORKS)/bin/python bench/train/stall.py
