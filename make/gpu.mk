# make test-gpu                   tests the CUDA paths, then times them; it skips without a GPU
# make test-gpu PYTHON=PATH       the same with a Python of your own, in which it installs nothing
# make test-gpu ARGS=--help       the timing's options

GPU_VENV := .venv-gpu
GPU_PYTHON := $(if $(filter command line,$(origin PYTHON)),$(PYTHON),$(SPARROW_PYTHON))
GPU_MODULES := torch transformers peft safetensors numpy pytest

.PHONY: test-gpu gpu-checks

test-gpu:
	@if ! nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then \
		echo "test-gpu: SKIPPED, since nvidia-smi lists no GPU"; \
	elif [ -n "$(GPU_PYTHON)" ]; then \
		$(MAKE) --no-print-directory all gpu-checks PYTHON="$(GPU_PYTHON)"; \
	else \
		$(MAKE) --no-print-directory all $(GPU_VENV)/dev-installed gpu-checks VENV=$(GPU_VENV); \
	fi

# With a GPU present, a Python that cannot use it is a failure and not a skip.
gpu-checks:
	@for module in $(GPU_MODULES); do \
		$(PYTHON) -c "import importlib.util as u, sys; sys.exit(not u.find_spec('$$module'))" || \
		{ echo "test-gpu: $(PYTHON) lacks $$module; it needs $(GPU_MODULES)" >&2; exit 1; }; \
	done
	@$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else \
		f"test-gpu: PyTorch {torch.__version__} cannot use the GPU; give PYTHON=PATH " \
		"of one with a CUDA build that suits the driver")'
	$(PYTHON) -m pytest -q tests/python/gpu_weights.py
	PYTHONPATH=python:tests/python $(PYTHON) bench/gpu/publish.py $(ARGS)
