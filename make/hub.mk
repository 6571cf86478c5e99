# make test-slow     runs the tests that wait out real timeouts or start whole fleets
# make test-memory   checks the one-copy bound on a 1.5 GiB model, and the loss's memory at 32k
#                    tokens; it needs 6 GB of RAM and 20 of disk

.PHONY: test-slow test-memory
test-slow: all $(VENV)/dev-installed
	$(PYTHON) -m pytest -q --numprocesses 2 $(wildcard tests/python/opt_in/slow_*.py)

test-memory: all $(VENV)/dev-installed
	$(PYTHON) -m pytest -qs tests/python/opt_in/large_memory.py
	THP_MEM_ALLOC_ENABLE=1 $(PYTHON) -m pytest -qs tests/python/opt_in/large_logits.py
