# make test-verifiers   the gateway's example on the real verifiers; `make test-stack` includes it
# It gets an environment on top of the tests' own, and runs with no network but loopback.

.PHONY: test-verifiers

VERIFIERS_VENV := build/verifiers-venv
VERIFIERS_PYTHON := $(VERIFIERS_VENV)/bin/python

test-stack: test-verifiers

$(VERIFIERS_VENV)/installed: $(VENV)/dev-installed
	@$(INSTALL) iproute2 util-linux
	@echo "Installing verifiers into $(VERIFIERS_VENV)"
	@python3 -m venv $(VERIFIERS_VENV)
	@$(PYTHON) $(SITE) >"$$($(VERIFIERS_PYTHON) $(SITE))/tests.pth"
	@$(VERIFIERS_PYTHON) -m pip --disable-pip-version-check install --quiet verifiers==0.4.0
	@touch $@

test-verifiers: all $(VERIFIERS_VENV)/installed
	@$(call fetch_smollm2,$(PYTHON))
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/tests/helpers \
		tools/loopback-only $(VERIFIERS_PYTHON) -m pytest -q tests/stack/test_verifiers.py $(ARGS)
