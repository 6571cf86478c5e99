"""The wheel of `make wheel`: what it holds, and that it works on a bare system."""

import platform
import re
import zipfile

import pytest

from places import HERE, LIBRARIES, ROOT, run

# No algorithm can be had under these settings, unless the system's FIPS provider is loaded.
FIPS_SETTINGS = """
openssl_conf = start
[start]
alg_section = algorithms
[algorithms]
default_properties = fips=yes
"""


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def test_the_tag_is_that_of_the_newest_glibc_needed(wheel, unpacked):
    tag = re.search(rf"-py3-none-manylinux_2_(\d+)_{platform.machine()}\.", wheel.name)
    binaries = [*unpacked.rglob("*.so*"), *unpacked.glob("*.data/scripts/sparrow")]
    needed = re.findall(r"GLIBC_2\.(\d+)", run("readelf", "--version-info", *binaries))
    assert max(map(int, needed)) == int(tag[1])
    assert "arc4random" not in run("nm", "--dynamic", "--undefined-only", *binaries)


def test_the_command_is_a_program_that_needs_only_glibc(unpacked):
    [command] = unpacked.glob("*.data/scripts/sparrow")
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", run("readelf", "--dynamic", command))
    assert {name for name in needed if not name.startswith("ld-")} == {"libc", "libm"}


def test_the_library_neither_lends_nor_borrows_openssl(unpacked):
    library = unpacked / "sparrowrl/libsparrow.so"
    defined = run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    assert defined and all(name.startswith("spw_") for name in defined)
    assert not re.search(r" (SSL|EVP|OPENSSL|curl)_", run("nm", "--dynamic", library))


def test_each_bundled_library_has_its_licence_and_version(unpacked):
    [licences] = unpacked.glob("*.dist-info/licenses")
    assert "Apache License" in (licences / "LICENSE").read_text()
    listed = [line.split()[0] for line in (licences / "bundled/VERSIONS").read_text().splitlines()]
    assert {"openssl", "libzstd", "xxhash", "jansson", "sqlite3", "curl", "expat"} <= set(listed)
    for name in listed:
        assert "Copyright" in (licences / f"bundled/{name}.txt").read_text()


def test_its_own_libcurl_reads_a_bucket_and_verifies_certificates(unpacked):
    [command] = unpacked.glob("*.data/scripts/sparrow")
    command.chmod(0o755)
    line = [ROOT / "tools/loopback-only", ROOT / ".venv/bin/python", "-m", "pytest", "-q"]
    line += ["tests/bucket", "-k", "certificates", "-o", f"pythonpath={unpacked} tests/helpers"]
    assert "1 passed" in run(*line, cwd=ROOT, SPARROW_BINARY=command)


def test_it_works_on_a_system_with_none_of_the_libraries(wheel, bare):
    bare.put(wheel, HERE / "round_trip.py")
    bare.make_venv()
    bare.shell(f"venv/bin/python -m pip install --no-index --no-compile {wheel.name}")
    (bare.folder / "root/fips.cnf").write_text(FIPS_SETTINGS)
    # apt and Python bring most of them along.
    with bare.without(*(f"usr/lib/*/lib{name}.so*" for name in LIBRARIES)):
        trip = bare.shell("OPENSSL_CONF=/root/fips.cnf venv/bin/python round_trip.py")
        assert "version 1 arrived" in trip
        assert "needs torch" in bare.shell("venv/bin/sparrow demo", status=1)
