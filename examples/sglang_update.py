"""Makes an SGLang server load the version that `sparrow follow` has just written.

    sparrow follow --dir /dev/shm/model --hub @actor.url \\
        --exec 'python3 examples/sglang_update.py http://127.0.0.1:30000'

It needs only the standard library. The server needs an admin key, which both it and this script
take from $SGLANG_ADMIN_API_KEY. $SGLANG_API_KEY is sent if that is not set.

It exits 1 if the server did not take the version. sglang.sh then stops the server.
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping

# For the server to start, and again for it to load. `follow` allows half an hour in all.
PATIENCE_SECONDS = 14 * 60


def update(server: str) -> None:
    body = {
        "model_path": os.environ["SPARROW_MODEL"],
        "weight_version": os.environ["SPARROW_VERSION"],
        "flush_cache": True,
    }
    # A busy server cannot flush its cache unless it is paused. After a refusal it stays so.
    post(server, "pause_generation", {"mode": "retract"})
    post(server, "update_weights_from_disk", body)
    post(server, "continue_generation", {})


def post(server: str, route: str, body: Mapping[str, object]) -> None:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("SGLANG_ADMIN_API_KEY") or os.environ.get("SGLANG_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    url = f"{server.rstrip('/')}/{route}"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    # The server reads this machine's files, so no proxy lies on the way to it.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            opener.open(request, timeout=PATIENCE_SECONDS).close()
            return
        except urllib.error.HTTPError as error:
            said = error.read(1000).decode(errors="replace")
            if error.code in (401, 403):
                said += "; give the server and this script the same $SGLANG_ADMIN_API_KEY"
            sys.exit(f"SGLang refused version {os.environ['SPARROW_VERSION']}: {error.code} {said}")
        except urllib.error.URLError as error:
            # A server that is still starting refuses connections.
            if not isinstance(error.reason, ConnectionRefusedError) or time.monotonic() > deadline:
                raise
            time.sleep(1)


if __name__ == "__main__":
    if len(sys.argv) != 2 or "SPARROW_MODEL" not in os.environ:
        sys.exit(__doc__)
    try:
        update(sys.argv[1])
    except (OSError, ValueError) as error:
        sys.exit(f"cannot update SGLang at {sys.argv[1]}: {error}")
