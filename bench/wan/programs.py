"""Starts Sparrow's hub, and the clients built from this folder, on a lab's hosts."""

from collections.abc import Mapping
from pathlib import Path

from lab import BUILD, PROGRAMS, Host, Process, wait_for

SPARROW = BUILD / "sparrow"
HUB_PORT, RELAY_PORT = 7000, 7100


def start_hub(
    host: Host,
    folder: Path,
    *flags: object,
    congestion: str = "",
    program: Path = SPARROW,
    environment: Mapping[str, str] = {},
) -> Process:
    listen = f"{host.address}:{HUB_PORT}"
    url = folder / "actor.url"
    hub = host.start(
        "hub",
        *(program, "hub", "--dir", folder, "--listen", listen, *flags),
        SPARROW_CONGESTION=congestion,
        **environment,
    )

    def is_up() -> bool:
        hub.check_alive()
        return host.listens_on(HUB_PORT) and url.exists() and listen in url.read_text()

    wait_for(is_up, "the hub")
    return hub


def start_client(
    host: Host,
    kind: str,
    name: str,
    run: Path,
    congestion: str = "",
    program: Path | None = None,
    environment: Mapping[str, str] = {},
    **settings: object,
) -> Process:
    """`kind` is publisher, follower or fetcher, unless there is a `program`.

    driver.h lists the settings."""
    url = run / ("trainer.url" if kind == "publisher" else "actor.url")
    settings = {"hub": f"@{url}", "name": name, "scratch": host.lab.folder, **settings}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    program = program or PROGRAMS / f"wan_{kind}"
    return host.start(name, program, *arguments, SPARROW_CONGESTION=congestion, **environment)
