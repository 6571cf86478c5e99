# make gpu-kit                    builds build/gpu-kit, for a GPU host: see docs/reference/gpu-kit.md
# make test-gpu                   runs the kit's script on this checkout; it skips without a GPU
# make test-gpu PYTHON=PATH       the same with a Python of your own, in which it installs nothing
# make test-gpu ARGS=--help       the script's options

GPU_KIT := build/gpu-kit
GPU_KIT_FILES := $(wildcard tests/gpu/*.py) tests/gpu/requirements.txt \
	$(addprefix tests/helpers/,cluster.py command.py pieces.py stalls.py tiny.py)
GPU_VENV := .venv-gpu
GPU_PYTHON := $(if $(filter command line,$(origin PYTHON)),$(PYTHON),$(SPARROW_PYTHON))

.PHONY: gpu-kit test-gpu gpu-checks

# `sparrow train` reads its prompts with charset-normalizer, which a host need not have.
gpu-kit: wheel
	@rm -rf $(GPU_KIT) && mkdir -p $(GPU_KIT)
	@cp dist/sparrowrl-*.whl $(GPU_KIT_FILES) $(GPU_KIT)
	@$(WHEEL_VENV)/bin/pip --disable-pip-version-check download --quiet --dest $(GPU_KIT) \
		--only-binary :all: --platform any $$(grep ^charset-normalizer requirements-dev.txt)
	@echo "Copy $(GPU_KIT) to a GPU host, and run its run.py there"

test-gpu:
	@if ! nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then \
		echo "test-gpu: SKIPPED, since nvidia-smi lists no GPU"; \
	elif [ -n "$(GPU_PYTHON)" ]; then \
		$(MAKE) --no-print-directory all gpu-checks PYTHON="$(GPU_PYTHON)"; \
	else \
		$(MAKE) --no-print-directory all $(GPU_VENV)/dev-installed gpu-checks VENV=$(GPU_VENV); \
	fi

gpu-checks:
	$(PYTHON) tests/gpu/run.py --checkout . --out build/gpu-report $(ARGS)
