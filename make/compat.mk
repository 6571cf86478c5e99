# make test-compat   builds the first release from git, and runs it with today's code

RELEASE := 94a2659
RELEASE_FOLDER := build/release-$(RELEASE)

.PHONY: test-compat
test: test-compat

ifeq ($(shell git cat-file -t $(RELEASE) 2>/dev/null),commit)
test-compat: all $(RELEASE_FOLDER)/built $(VENV)/dev-installed
	SPARROW_OLD_RELEASE=$(RELEASE_FOLDER) PYTHONPATH=tests/helpers \
		$(PYTHON) -m pytest -q --numprocesses 2 tests/compat
test-bucket test-stores: $(RELEASE_FOLDER)/built
test-bucket test-stores: export SPARROW_OLD_RELEASE := $(abspath $(RELEASE_FOLDER))
else
test-compat:
	@echo "test-compat skipped: this clone lacks commit $(RELEASE), the release that it tests against"
endif

# These tests move little data, so the release is built for a short build and not for speed.
$(RELEASE_FOLDER)/built:
	@echo "Building release $(RELEASE)"
	@rm -rf $(@D) && mkdir -p $(@D) && git archive $(RELEASE) | tar -x -C $(@D)
	@cd $(@D) && $(call build,build,-DCMAKE_BUILD_TYPE=None) >/dev/null
	@touch $@
