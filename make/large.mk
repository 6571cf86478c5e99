# make test-large   runs diff and apply on a tensor of over 2^32 elements; it needs 4.3 GB of disk

.PHONY: test-large
test-large: all $(VENV)/dev-installed
	$(PYTHON) -m pytest -q tests/python/opt_in/large_files.py
