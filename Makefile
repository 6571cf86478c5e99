# make        builds build/sparrow and build/libsparrow.so
# make demo   runs GRPO on a small model, with a hub and two actors
# make test   runs every check that fits in 20 minutes; make test-long runs the longest Python tests
# make/*.mk have the benchmarks and the longer tests. Each target installs what it needs.

VENV := .venv
PYTHON := $(VENV)/bin/python
JOBS ?= $(shell nproc)
INSTALL := tools/install-system-packages
BUILD_PACKAGES := gcc libc6-dev cmake ninja-build pkg-config libssl-dev libzstd-dev libxxhash-dev \
	libjansson-dev libcurl4-openssl-dev libsqlite3-dev libexpat1-dev
CHECKED := -DSPARROW_TESTS=ON -DSPARROW_BENCH=ON -DSPARROW_WERROR=ON
SANITIZERS := address,undefined
C_FILES = $(shell find include src tests bench examples -name '*.[ch]' 2>/dev/null)

export HF_HUB_DISABLE_TELEMETRY := 1

# $(call build,FOLDER,CMAKE OPTIONS[,TARGETS])
build = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) >/dev/null && \
	cmake --build $(1) -j $(JOBS) $(if $(3),--target $(3))

.PHONY: all demo test lint format test-c test-python test-long checked-build public-names clean
.NOTPARALLEL:

all:
	@$(INSTALL) $(BUILD_PACKAGES)
	@$(call build,build)

$(VENV)/demo-installed: requirements-demo.txt
	@$(INSTALL) python3 python3-venv
	@echo "Installing PyTorch and transformers into $(VENV)"
	@python3 -m venv $(VENV)
	@tools/install-torch $(PYTHON)
	@$(PYTHON) -m pip --disable-pip-version-check install --quiet -r $<
	@echo ../../../../python >"$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/sparrowrl.pth"
	@touch $@

$(VENV)/dev-installed: requirements-dev.txt $(VENV)/demo-installed
	@echo "Installing the test tools into $(VENV)"
	@$(PYTHON) -m pip --disable-pip-version-check install --quiet -r $<
	@touch $@

demo: all $(VENV)/demo-installed
	build/sparrow demo $(ARGS)

test: lint test-c test-python

checked-build:
	@$(INSTALL) $(BUILD_PACKAGES) libcmocka-dev
	@$(call build,build/checked,$(CHECKED))

lint: checked-build $(VENV)/dev-installed
	@echo clang-format; $(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	@echo mypy and clang-tidy; $(VENV)/bin/mypy & \
		tools/run-clang-tidy $(VENV)/bin/clang-tidy build/checked $(JOBS) $(filter %.c,$(C_FILES)); \
		tidy=$$?; wait $$! && exit $$tidy

format: $(VENV)/dev-installed
	@$(VENV)/bin/clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format

test-c: checked-build
	ctest --test-dir build/checked -j $(JOBS) --output-on-failure --no-tests=error
	@$(call build,build/sanitized,-DSPARROW_TESTS=ON -DSPARROW_WERROR=ON \
		-DSPARROW_SANITIZE=$(SANITIZERS) -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1)
	ctest --test-dir build/sanitized -j $(JOBS) --output-on-failure --no-tests=error

# Each worker loads PyTorch, and many tests start processes of their own, so two are enough.
test-python: all $(VENV)/dev-installed
	$(PYTHON) -m pytest -q --numprocesses 2 --dist loadfile -m "not long"

test-long: all $(VENV)/dev-installed
	$(PYTHON) -m pytest -q --numprocesses 2 -m long

public-names: all $(VENV)/dev-installed
	PYTHONPATH=tests/helpers $(PYTHON) tests/python/project/test_public_names.py

clean:
	rm -rf build

include $(wildcard make/*.mk)
