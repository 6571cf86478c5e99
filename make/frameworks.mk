# make test-frameworks   the tests with real TRL, Ray, TensorBoard and W&B; `make test-stack` includes it
# They get an environment on top of the tests' own, and run with no network but loopback.

.PHONY: test-frameworks

FRAMEWORKS := build/frameworks-venv
# The last release whose trainer takes a rollout worker and a weight transfer as arguments.
OLDER_TRL := 1.17.1
SITE := -c 'import site; print(site.getsitepackages()[0])'
PIP_INSTALL := $(FRAMEWORKS)/bin/python -m pip --disable-pip-version-check install --quiet
frameworks_test = PYTHONPATH=$(1)$(CURDIR)/python:$(CURDIR)/tests/helpers \
	tools/loopback-only $(FRAMEWORKS)/bin/python -m pytest -q

$(FRAMEWORKS)/installed: requirements-frameworks.txt $(VENV)/dev-installed
	@$(INSTALL) iproute2 util-linux
	@echo "Installing TRL, Ray, TensorBoard and W&B into $(FRAMEWORKS)"
	@python3 -m venv $(FRAMEWORKS)
	@$(PYTHON) $(SITE) >"$$($(FRAMEWORKS)/bin/python $(SITE))/tests.pth"
	@$(PIP_INSTALL) -r $<
	@$(PIP_INSTALL) --no-deps --upgrade --target $(FRAMEWORKS)/older-trl trl==$(OLDER_TRL)
	@touch $@

test-frameworks: all $(FRAMEWORKS)/installed
	$(call frameworks_test) $(addprefix tests/stack/test_,ray.py trl.py trl_loss.py charts.py)
	$(call frameworks_test,$(CURDIR)/$(FRAMEWORKS)/older-trl:) tests/stack/test_trl.py
