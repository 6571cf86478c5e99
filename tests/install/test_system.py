"""What `cmake --install` puts under a prefix, and the hub's systemd unit."""

import re

import pytest

from places import ROOT, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / "build", "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def release(prefix):
    return run(prefix / "bin/sparrow", "--version").split()[1]


def test_these_files_and_no_others(prefix, release):
    files = {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()}
    assert files == {
        "bin/sparrow",
        "include/sparrow.h",
        "lib/libsparrow.so",
        "lib/libsparrow.so.0",
        f"lib/libsparrow.so.{release}",
        "lib/pkgconfig/sparrow.pc",
        "share/man/man1/sparrow.1",
    }


def test_pkg_config_follows_the_prefix(prefix, release, tmp_path):
    found_here = {"PKG_CONFIG_PATH": prefix / "lib/pkgconfig"}
    assert run("pkg-config", "--modversion", "sparrow", **found_here).strip() == release
    flags = run("pkg-config", "--cflags", "--libs", "sparrow", **found_here).split()
    run("cc", ROOT / "examples/actor.c", *flags, "-o", tmp_path / "actor")
    loaded = run("ldd", tmp_path / "actor", LD_LIBRARY_PATH=prefix / "lib")
    assert f"libsparrow.so.0 => {prefix}/lib/" in loaded


def test_the_man_page_is_valid_and_has_every_line_of_help(prefix):
    page, sparrow = prefix / "share/man/man1/sparrow.1", prefix / "bin/sparrow"
    assert run("mandoc", "-T", "lint", "-W", "warning", page) == ""
    text = re.sub(".\b", "", run("mandoc", "-T", "ascii", "-O", "width=1000", page))
    _, *parts = re.split(r"^   (\w+)$", text, flags=re.M)
    sections = {
        name: " ".join(body.split()) for name, body in zip(parts[::2], parts[1::2], strict=True)
    }
    summaries = dict(re.findall(r"^  (\w+) +(.*)", run(sparrow, "--help"), re.M))
    assert list(sections) == list(summaries)

    source = (ROOT / "src/cli/main.c").read_text()
    in_python = re.findall(r'\.name = "(\w+)"', source)
    for name, section in sections.items():
        assert summaries[name] in section
        if name not in in_python:
            for line in re.findall(r"^  .*", run(sparrow, name, "--help"), re.M):
                assert " ".join(line.split()) in section


def test_systemd_accepts_the_unit_and_rates_it_confined(prefix, tmp_path):
    unit = tmp_path / "sparrow-hub.service"
    text = (ROOT / "packaging" / unit.name).read_text()
    unit.write_text(text.replace("/usr/local", str(prefix)))
    assert run("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit) == ""
    # The threshold is in tenths of its exposure score, which runs from 0 to 10.
    run("systemd-analyze", "security", "--offline=yes", "--threshold=20", unit)
