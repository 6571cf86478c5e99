"""Runs commands as a user would: outside the checkout, or in a bare system."""

import contextlib
import os
import subprocess
from pathlib import Path

import pip

ROOT = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent
LIBRARIES = ["ssl", "crypto", "zstd", "xxhash", "jansson", "sqlite3", "curl"]  # Python needs Expat.
_NOT_INHERITED = ("PYTHONPATH", "SPARROW_PYTHON", "LD_LIBRARY_PATH", "PYTHONDONTWRITEBYTECODE")


def run(*line, cwd="/", status=0, **variables):
    """Returns both outputs as one."""
    inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    done = subprocess.run(
        list(map(str, line)),
        cwd=cwd,
        env=inherited | {key: str(value) for key, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3600,
    )
    assert done.returncode == status, f"{line} exited with {done.returncode}:\n{done.stdout}"
    return done.stdout


class BareSystem:
    """A copy of what debootstrap made. Its processes and mounts end with each command."""

    def __init__(self, folder):
        self.folder = folder
        run("cp", "-a", "--reflink=auto", ROOT / "build/install/root", folder)
        run("cp", "--remove-destination", "/etc/hosts", "/etc/resolv.conf", folder / "etc")

    def put(self, *files):
        run("cp", "-r", *files, self.folder / "root")

    def make_venv(self):
        """With this machine's pip, so that the system needs no package for it."""
        self.shell("python3 -m venv --without-pip venv")
        [packages] = self.folder.glob("root/venv/lib/*/site-packages")
        run("cp", "-r", Path(pip.__file__).parent, packages)

    def shell(self, script, **options):
        isolated = ["unshare", "--pid", "--kill-child", f"--mount-proc={self.folder}/proc"]
        proxies = [f"{key}={value}" for key, value in os.environ.items() if key.endswith("_proxy")]
        variables = ["HOME=/root", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", *proxies]
        inside = ["chroot", self.folder, "env", "-i", "-C", "/root", *variables]
        return run(*isolated, *inside, "sh", "-ec", script, **options)

    @contextlib.contextmanager
    def without(self, *patterns):
        hidden = [path for pattern in patterns for path in self.folder.glob(pattern)]
        assert hidden
        (attic := self.folder.with_name("attic")).mkdir(exist_ok=True)
        for path in hidden:
            path.rename(attic / path.name)
        try:
            yield
        finally:
            for path in hidden:
                (attic / path.name).rename(path)
