"""Ports and connections, for what the Python side serves."""

import re
import resource
import socket

from sparrowrl._errors import InvalidError

_SPARE_DESCRIPTORS = 1024
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]:|(?P<host>[^:]+):)?(?P<port>[0-9]{1,5})")


def listen_on(address: str) -> socket.socket:
    """`address` is HOST:PORT, or a port of loopback. Port 0 takes a free one."""
    parts = _HOST_AND_PORT.fullmatch(str(address))
    if not parts or int(parts["port"]) > 65535:
        raise InvalidError(f"an address to listen on is PORT or HOST:PORT, not {address!r}")
    host = parts["v6"] or parts["host"] or "127.0.0.1"
    family = socket.AF_INET6 if parts["v6"] else socket.AF_INET
    try:
        return socket.create_server((host, int(parts["port"])), family=family)
    except (OSError, TypeError) as error:
        raise InvalidError(f"cannot listen on {address}: {error}") from None


def reachable_at(port: socket.socket) -> str:
    """HOST:PORT for a URL. A port that is open on every address goes by the machine's name."""
    host, number = port.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"[{host}]:{number}" if ":" in host else f"{host}:{number}"


def allow_connections(wanted: int) -> int:
    """Raises the limit of open files, often 1,024. Returns how many connections fit in it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(wanted + _SPARE_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return min(wanted, max(allowed - _SPARE_DESCRIPTORS, allowed // 2))
