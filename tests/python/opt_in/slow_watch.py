"""Tests of the hub's HTTP side that wait out its timeouts."""

from hub.test_watch_http import connect, port_of


def test_a_request_that_never_ends_is_dropped(hub):
    with connect(port_of(hub)) as client:
        client.sendall(b"GET / HTTP/1.1\r\n")
        assert client.recv(1) == b""
