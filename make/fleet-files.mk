# make test-fleet-files   examples/fleet with buildah, a Kubernetes API server, Slurm and SkyPilot;
#                         `make test-stack` includes it. It needs root, and micromamba, mamba or conda.

.PHONY: test-fleet-files

test-stack: test-fleet-files

build/kubernetes/installed:
	@tools/install-conda-packages $(@D) kubernetes-server=1.34 kubernetes-client=1.34 etcd
	@touch $@

build/skypilot-venv/installed:
	@echo "Installing SkyPilot into $(@D)"
	@python3 -m venv $(@D)
	@$(@D)/bin/python -m pip --disable-pip-version-check install --quiet skypilot==0.14.3
	@touch $@

# The images install packages, so they are built before the network is cut off.
test-fleet-files: all $(VENV)/dev-installed build/install/root build/kubernetes/installed \
		build/skypilot-venv/installed
	@$(INSTALL) buildah slurmctld slurmd slurm-client iproute2 util-linux openssl
	PYTHONPATH=tests/helpers $(PYTHON) tests/stack/fleet_images.py
	tools/loopback-only $(PYTHON) -m pytest -q tests/stack/test_fleet_files.py $(ARGS)
