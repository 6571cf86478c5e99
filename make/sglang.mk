# make test-sglang   the engine and the recipe on a real SGLang, on the CPU; `make test-stack` includes it
# SGLang gets an environment on top of the tests' own, and runs with no network but loopback.

.PHONY: test-sglang

SGLANG_VENV := build/sglang-venv
SGLANG_PYTHON := $(SGLANG_VENV)/bin/python
SGLANG_INSTALL := $(SGLANG_PYTHON) -m pip --disable-pip-version-check install --quiet

test-stack: test-sglang

# SGLang imports torchvision, whose compiled operators need CUDA's PyTorch. Text models use none of
# them, so the file that looks them up is emptied.
$(SGLANG_VENV)/installed: requirements-sglang.txt $(VENV)/dev-installed
	@$(INSTALL) iproute2 util-linux libnuma1
	@echo "Installing SGLang into $(SGLANG_VENV)"
	@python3 -m venv $(SGLANG_VENV)
	@$(PYTHON) $(SITE) >"$$($(SGLANG_PYTHON) $(SITE))/tests.pth"
	@$(SGLANG_INSTALL) -r $<
	@$(SGLANG_INSTALL) --no-deps sglang==1.0.1 torchvision==0.28.0
	@: >"$$($(SGLANG_PYTHON) $(SITE))/torchvision/_meta_registrations.py"
	@touch $@

test-sglang: all $(SGLANG_VENV)/installed
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/tests/helpers \
		tools/loopback-only $(SGLANG_PYTHON) -m pytest -q $(wildcard tests/stack/test_sglang*.py) $(ARGS)
