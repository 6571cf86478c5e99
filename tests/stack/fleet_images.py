"""Builds the Dockerfile, and runs the SkyPilot task's setup, each on a bare Debian system.

The results are folders in build/fleet/. The tests lend them this environment's PyTorch.
"""

import json
import shutil
import subprocess
from pathlib import Path

import yaml

from command import ROOT

FLEET, BUILT = ROOT / "examples/fleet", ROOT / "build/fleet"
TASK = yaml.safe_load((FLEET / "skypilot.yaml").read_text())
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*line):
    storage = "--root", BUILT / "images", "--runroot", BUILT / "run", "--storage-driver", "vfs"
    ended = subprocess.run(
        ["buildah", *storage, *line], check=True, stdout=subprocess.PIPE, text=True
    )
    return ended.stdout.strip()


def shell(container, script, *flags):
    buildah("run", "--isolation", "chroot", *flags, container, "bash", "-ec", script)


def keep(container, name):
    Path(buildah("mount", container)).rename(BUILT / name)


def main():
    shutil.rmtree(BUILT, ignore_errors=True)
    BUILT.mkdir()
    base = buildah("from", "scratch")
    buildah("add", base, ROOT / "build/install/root", "/")
    shell(base, "apt-get update; apt-get install -y --no-install-recommends python3-pip sudo")
    # This machine's, which a mirror of PyPI may need.
    buildah("copy", base, CERTIFICATES, "/etc/mirror.crt")
    buildah("config", "--env=PIP_CERT=/etc/mirror.crt", "--env=PIP_BREAK_SYSTEM_PACKAGES=1", base)
    buildah("commit", base, "base")

    recipe = "--isolation=chroot", "--format=docker", "--pull-never", "--file", FLEET / "Dockerfile"
    buildah("build", *recipe, "--build-arg=BASE=localhost/base", "--tag=actor", ROOT)
    config = json.loads(buildah("inspect", "--type=image", "actor"))["Docker"]["config"]
    (BUILT / "docker.json").write_text(json.dumps(config))
    keep(buildah("from", "--pull-never", "localhost/actor"), "docker")

    subprocess.run(["git", "archive", "-o", BUILT / "sparrow.tar.gz", "HEAD"], cwd=ROOT, check=True)
    [(target, source)] = TASK["file_mounts"].items()
    buildah("copy", base, BUILT / source, target.replace("~", "/root"))
    # No extra has this engine's name, so pip installs Sparrow alone.
    shell(base, TASK["setup"], "--env=ENGINE=transformers", "--env=HOME=/root")
    keep(base, "skypilot")
    shutil.rmtree(BUILT / "images")


if __name__ == "__main__":
    main()
