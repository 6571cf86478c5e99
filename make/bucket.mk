# make test-bucket                     runs the hub against MinIO, as make test does
# make test-bucket STORE=seaweedfs     the same against SeaweedFS
# make test-stores                     both, with the tests that wait out real timeouts
# make soak-bucket                     kills the hub and deletes its folder 100 times, in a live run
# make bench-bucket                    the hub's uplink with 8 and 32 followers; it needs root
# make bench-lone                      the 8B run in miniature on eight lone hosts; it needs root
# The servers come from conda-forge. They run in a network namespace that has only loopback.

STORE := minio
STORE_PACKAGE_minio := minio-server
STORE_PACKAGE_seaweedfs := seaweedfs
BUCKET_TESTS := tools/loopback-only $(PYTHON) -m pytest -q --numprocesses 3 tests/bucket

.PHONY: test-bucket test-stores soak-bucket bench-bucket bench-lone

ifeq ($(shell command -v micromamba || command -v mamba || command -v conda),)
.PHONY: no-test-bucket
test: no-test-bucket
no-test-bucket:
	@echo "test-bucket skipped: its server needs micromamba, mamba or conda"
else
test: test-bucket
endif

build/stores/%/installed:
	@$(INSTALL) iproute2 util-linux openssl
	@tools/install-conda-packages $(abspath $(@D)) $(STORE_PACKAGE_$*)
	@touch $@

test-bucket: all $(VENV)/dev-installed build/stores/$(STORE)/installed
	SPARROW_STORE=$(STORE) $(BUCKET_TESTS) -m "not slow" $(ARGS)

test-stores: all watch-tools $(VENV)/dev-installed build/stores/minio/installed \
		build/stores/seaweedfs/installed
	SPARROW_STORE=minio $(BUCKET_TESTS) $(ARGS)
	SPARROW_STORE=seaweedfs $(BUCKET_TESTS) $(ARGS)

soak-bucket: checked-build $(VENV)/dev-installed build/stores/$(STORE)/installed
	@SPARROW_STORE=$(STORE) PYTHONPATH=tests/helpers tools/loopback-only \
		$(PYTHON) tests/soak/bucket.py build/checked $(ARGS)

bench-bucket: wan-lab build/stores/minio/installed
	@PYTHONPATH=bench/codec $(PYTHON) bench/wan/bucket.py $(ARGS)

# A delta in miniature would fit in one part, so the parts shrink too.
bench-lone: $(VENV)/dev-installed build/stores/minio/installed
	@$(INSTALL) $(BUILD_PACKAGES) iproute2 util-linux
	@$(call build,build/miniature,-DSPARROW_BENCH=ON -DCMAKE_C_FLAGS=-DPART_PIECES=2, \
		sparrow_cli wan_line paper_hub paper_trainer paper_actor) >&2
	@SPARROW_BUILD=build/miniature PYTHONPATH=bench/wan:bench/codec \
		$(PYTHON) bench/paper/lone.py $(ARGS)
