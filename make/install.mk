# make wheel          builds a wheel in dist/ that needs nothing of the system but glibc
# make test-install   installs that wheel, the last commit and the C files, each as a user would;
#                     it needs root, for a bare system in build/install/; ARGS go to pytest.
#                     It runs the GPU kit on the CPU, in an environment made by KIT_PYTHON=python3

WHEEL_VENV := .venv-wheel
WHEEL_CURL := build/libcurl
BARE_ROOT := build/install/root
KIT_PYTHON := python3
KIT_VENV := build/install/kit-venv

.PHONY: wheel test-install

$(WHEEL_VENV)/installed: packaging/requirements.txt
	@$(INSTALL) python3 python3-venv
	@echo "Installing the packaging tools into $(WHEEL_VENV)"
	@python3 -m venv $(WHEEL_VENV)
	@$(WHEEL_VENV)/bin/pip --disable-pip-version-check install --quiet -r $<
	@touch $@

$(WHEEL_CURL)/release: tools/build-libcurl
	@$(INSTALL) $(BUILD_PACKAGES) dpkg-dev
	@tools/build-libcurl $(@D)

# SQLite's archive asks for zlib. auditwheel gives the wheel the oldest platform tag that is true.
wheel: $(WHEEL_VENV)/installed $(WHEEL_CURL)/release
	@$(INSTALL) $(BUILD_PACKAGES) zlib1g-dev
	@rm -rf build/wheel/unrepaired dist/sparrowrl-*.whl
	PKG_CONFIG_PATH=$(abspath $(WHEEL_CURL))/lib/pkgconfig \
	$(WHEEL_VENV)/bin/python -m pip --disable-pip-version-check wheel --quiet --no-build-isolation \
		--config-settings build-dir=build/wheel --config-settings cmake.define.SPARROW_BUNDLE=ON \
		--wheel-dir build/wheel/unrepaired .
	PATH="$(abspath $(WHEEL_VENV))/bin:$$PATH" auditwheel repair -w dist build/wheel/unrepaired/*.whl

# This machine's own release, with nothing but Python.
$(BARE_ROOT):
	@$(INSTALL) debootstrap
	@rm -rf $@.part && mkdir -p $@.part
	. /etc/os-release && debootstrap --variant=minbase --include=python3 \
		$$([ $$ID = ubuntu ] && echo --components=main,universe) $$VERSION_CODENAME $@.part >$@.log
	@mv $@.part $@

# PyTorch's CUDA build, as a GPU host has, though it takes several GB.
$(KIT_VENV)/installed: tests/gpu/requirements.txt
	@$(INSTALL) python3 python3-venv
	@echo "Installing what the GPU kit needs into $(KIT_VENV)"
	@$(KIT_PYTHON) -m venv --clear $(KIT_VENV)
	@$(KIT_VENV)/bin/pip --disable-pip-version-check install --quiet --no-compile -r $<
	@touch $@

test-install: all wheel gpu-kit $(BARE_ROOT) $(KIT_VENV)/installed \
		$(VENV)/dev-installed build/stores/minio/installed
	@$(INSTALL) git iproute2 mandoc systemd util-linux
	$(WHEEL_VENV)/bin/python -m pytest -q tests/install $(ARGS)
