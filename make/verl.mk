# make test-verl   verl's own trainer on two CPU ranks; `make test-stack` includes it
# verl gets an environment of its own, and runs with no network but loopback.

.PHONY: test-verl

VERL_VENV := build/verl-venv
VERL_PYTHON := $(VERL_VENV)/bin/python
VERL_INSTALL := $(VERL_PYTHON) -m pip --disable-pip-version-check install --quiet
# It lacks a private member that the plugin needs.
OLDER_VERL := 0.9.0

test-stack: test-verl

$(VERL_VENV)/installed: requirements-verl.txt
	@$(INSTALL) python3 python3-venv iproute2 util-linux
	@echo "Installing verl into $(VERL_VENV)"
	@python3 -m venv $(VERL_VENV)
	@tools/install-torch $(VERL_PYTHON)
	@$(VERL_INSTALL) -r $<
	@$(VERL_INSTALL) --no-deps --upgrade --target $(VERL_VENV)/older-verl verl==$(OLDER_VERL)
	@touch $@

# verl finds plugins only in installed packages. The code that runs is still the checkout's.
$(VERL_VENV)/plugin-installed: pyproject.toml $(VERL_VENV)/installed | all
	@$(VERL_INSTALL) --no-deps .
	@touch $@

test-verl: all $(VERL_VENV)/plugin-installed
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/tests/helpers \
		tools/loopback-only $(VERL_PYTHON) -m pytest -q tests/stack/test_verl.py $(ARGS)
