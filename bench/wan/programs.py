"""Starts Sparrow's hub, and the clients built from this folder, on a lab's hosts."""

from collections.abc import Mapping
from pathlib import Path

from lab import BUILD, PROGRAMS, Host, Process, wait_for

SPARROW = BUILD / "sparrow"
HUB_PORT, RELAY_PORT, STORE_PORT = 7000, 7100, 7200
MINIO = Path(__file__).parents[2] / "build/stores/minio/bin/minio"
BUCKET_FLAGS = ("--bucket", "s3://runs/bench")


def start_store(host: Host) -> dict[str, str]:
    """Starts MinIO, and returns what a hub needs in its environment to use it."""
    folder, key = host.lab.folder / "store", "benchmark"
    (folder / "runs").mkdir(parents=True)
    address = f"{host.address}:{STORE_PORT}"
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(host.lab.folder)}
    settings |= {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": key}
    host.start("store", MINIO, "server", "--quiet", "--address", address, folder, **settings)
    wait_for(lambda: host.listens_on(STORE_PORT), "the store")
    keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": key, "AWS_SESSION_TOKEN": ""}
    return keys | {"AWS_ENDPOINT_URL_S3": f"http://{address}"}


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
