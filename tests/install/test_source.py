"""Building on a bare system: the advice that pip passes on, then CMake's install with no Python."""

import re
import sys

import pytest

from places import ROOT, run

PIP_INSTALL = "venv/bin/python -m pip install --no-index --no-compile -f tools ./sparrow"
APT_INSTALL = "apt-get update && apt-get install -y"


def advice(bare):
    output = bare.shell(PIP_INSTALL, status=1)
    return re.search(r"Run this,\s+then\s+try\s+again:\s+(.*)", output)[1]


@pytest.fixture(scope="module")
def advised(bare, tmp_path_factory):
    """Follows the first advice, and returns it."""
    staging = tmp_path_factory.mktemp("staging")
    run("git", "clone", "--quiet", ROOT, staging / "sparrow")
    tools = ["scikit-build-core", "cmake", "ninja"]
    run(sys.executable, "-m", "pip", "download", "--dest", staging / "tools", *tools)
    bare.put(*staging.iterdir())
    bare.make_venv()
    (bare.folder / "etc/apt/apt.conf.d/lean").write_text('APT::Install-Recommends "false";\n')
    command = advice(bare)
    bare.shell(command)
    return command


def test_a_bare_system_is_told_everything_at_once(advised):
    assert advised.startswith(f"{APT_INSTALL} gcc libc6-dev pkg-config libssl-dev ")


def test_only_what_is_missing_is_named(bare, advised):
    with bare.without("usr/lib/*/pkgconfig/jansson.pc", "usr/lib/*/pkgconfig/sqlite3.pc"):
        assert advice(bare) == f"{APT_INSTALL} libjansson-dev libsqlite3-dev"


def test_the_advice_is_enough_to_install_and_use_the_c_files(bare, advised):
    bare.shell("apt-get install -y cmake make")
    with bare.without("usr/bin/python*"):
        bare.shell(
            """
            cd sparrow
            cmake -S . -B build -DCMAKE_BUILD_TYPE=None  # unoptimised, for speed
            cmake --build build -j "$(nproc)"
            cmake --install build
            ldconfig
            cc examples/actor.c $(pkg-config --cflags --libs sparrow) -o ../actor
            rm -r build
            test -s /usr/local/share/man/man1/sparrow.1
            """
        )
        assert "needs the Python package sparrowrl" in bare.shell("sparrow demo", status=1)
        status = bare.shell(
            """
            sparrow hub --dir run --listen 127.0.0.1:0 &
            until [ -e run/actor.url ]; do kill -0 $!; sleep 0.1; done
            ./actor @run/actor.url from-pkg-config &
            until sparrow status --hub @run/actor.url --json | grep '"from-pkg-config"'; do
                kill -0 $!
                sleep 0.1
            done
            """
        )
    assert '"from-pkg-config"' in status


def test_a_library_that_is_too_old_gets_no_useless_command(tmp_path):
    (tmp_path / "openssl.pc").write_text("Name: OpenSSL\nDescription: old\nVersion: 1.1.1f\n")
    output = run("cmake", "-S", ROOT, "-B", tmp_path, status=1, PKG_CONFIG_PATH=tmp_path)
    assert "needs openssl>=3, and this system has 1.1.1f" in output
    assert "apt-get" not in output
