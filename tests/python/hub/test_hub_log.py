"""A hub whose log is not being read."""

import fcntl
import os
import re
import select
import subprocess

import command
from cluster import wait_for


def test_it_serves_on_and_later_says_how_much_was_dropped(tmp_path, small):
    ours, theirs = os.pipe()
    filler = bytes(fcntl.fcntl(theirs, fcntl.F_GETPIPE_SZ))
    os.write(theirs, filler)
    url = tmp_path / "trainer.url"
    line = [command.SPARROW, "hub", "--dir", tmp_path, "--listen", "127.0.0.1:0"]
    with os.fdopen(ours, "rb", 0) as log, subprocess.Popen(line, stderr=theirs) as hub:
        os.close(theirs)
        try:
            wait_for(url.exists, "the hub's URL")
            assert command.run_json("publish", small[0], "--hub", f"@{url}")["version"] == 0
            assert log.read(len(filler)) == filler
            command.run("publish", small[1], "--hub", f"@{url}")
            text = b""
            while b" version 1: " not in text:
                assert select.select([log], [], [], 60)[0]
                text += log.read(4096)
        finally:
            hub.kill()
    dropped = re.match(rb"\S+ lines dropped while the log was not read: (\d+)\n", text)
    assert int(dropped[1]) >= 4 and b" version 0: " not in text
