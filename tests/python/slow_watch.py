"""Tests of the hub's HTTP side that wait out its timeouts."""

import contextlib
import os
import re
import subprocess

import command
from cluster import wait_for
from test_watch_http import connect, get, port_of
from toy_run import ToyActor


def test_a_request_that_never_ends_is_dropped(hub):
    with connect(port_of(hub)) as client:
        client.sendall(b"GET / HTTP/1.1\r\n")
        assert client.recv(1) == b""


def test_a_hub_that_is_stuck_is_not_healthy(tmp_path, start):
    """It is stuck on a log that nobody reads."""
    pipe = tmp_path / "log"
    os.mkfifo(pipe)
    log = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    line = ["hub", "--dir", tmp_path / "run", "--listen", "127.0.0.1:0"]
    start("sh", "-c", 'exec "$@" 2>"$0"', pipe, command.SPARROW, *line)
    told = subprocess.check_output(["grep", "-m1", "status page", pipe], text=True, timeout=60)
    port = int(re.search(r":(\d+)/", told)[1])
    assert get(port, "/healthz")[0] == 200

    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(log, b".")
    with ToyActor(f"@{tmp_path / 'run/actor.url'}", "logged"):
        wait_for(lambda: get(port, "/healthz")[0] == 503, "the hub to be stuck")
        os.read(log, 1 << 20)
        assert get(port, "/healthz")[0] == 200
    os.close(log)
