"""What the first release left on users' disks still opens: a run's keys, the folder of `follow`,
and scenarios. The key and the tokens in tests/golden/run-1/ were made for this test alone."""

import json
import shutil
import urllib.parse
import urllib.request

import pytest

import command
from toy_run import PATIENCE_MS, ToyTrainer

GOLDEN = command.ROOT / "tests" / "golden"
DIGESTS = json.loads((GOLDEN / "store-1" / "digests.json").read_text())


@pytest.fixture
def folder(lab):
    run = shutil.copytree(GOLDEN / "run-1", lab.folder / "run")
    shutil.copytree(GOLDEN / "store-1" / "versions", run / "versions")
    return run


def test_a_run_keeps_its_urls_its_publisher_and_its_status_token(lab, folder):
    hub = lab.hub("--http", "0.0.0.0:0")
    urls = {}
    for role in ("trainer", "actor"):
        old = (GOLDEN / "run-1" / f"{role}.url").read_text()
        urls[role] = old.replace("hub.example:7400", f"127.0.0.1:{hub.port}")
        assert (folder / f"{role}.url").read_text() == urls[role]
    status = command.run_json("status", "--hub", urls["actor"])
    assert status["version"]["digest"] == DIGESTS[-1]

    # Without its part 0, a part is let in only if the folder names its session.
    stored = json.loads((folder / "publisher.json").read_text())["client"]
    session = int.from_bytes(bytes.fromhex(stored), "little")
    with ToyTrainer(urls["trainer"], part=1, parts=2, session=session) as part:
        part.call("wait", PATIENCE_MS, None)

    token = (GOLDEN / "run-1" / "status.token").read_text().strip()
    port = urllib.parse.urlsplit(status["page"]).port
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/healthz?token={token}", timeout=60) as answer:
        assert answer.read() == b"ok\n"


@pytest.mark.parametrize("name", ["tokens.json", "publisher.json"])
def test_a_newer_format_is_refused_and_left_alone(folder, name):
    newer = (folder / name).read_text().replace('"format": 1', '"format": 2')
    (folder / name).write_text(newer)
    message = command.failure("hub", "--dir", folder, "--listen", "127.0.0.1:0")
    assert name in message and "newer Sparrow" in message
    assert (folder / name).read_text() == newer


@pytest.mark.usefixtures("folder")
def test_follow_goes_on_from_its_folder(lab):
    model = shutil.copytree(GOLDEN / "follow-1", lab.folder / "model", symlinks=True)
    old = (model / "current").resolve()
    hub = lab.hub()
    follower = lab.follow("model", hub.actor_url)
    follower.wait_for_version(2)
    anchor = GOLDEN / "store-1" / "versions" / "000000000000.anchor"
    assert 0 < hub.followers()["model"]["sent_bytes"] < anchor.stat().st_size
    hub.publish(GOLDEN / "follow-1" / "current")
    follower.wait_for_version(3)
    assert command.digest(follower.current) == DIGESTS[-1] and not old.exists()


def test_scenarios_mean_what_they_did():
    report = command.run_json("plan", GOLDEN / "scenario-1" / "every-field.jsonc")
    measured, raw, *_ = report["systems"]
    assert report["assumed"] == {} and len(report["systems"]) == 4
    assert (measured["delta_bytes"], raw["delta_bytes"]) == (1e6, 2e9)
    assert report["ideal"]["step_seconds"] == pytest.approx(100, rel=0.01)
    assert measured["step_seconds"] == pytest.approx(100 + 25, rel=0.01)
    dollars_a_second = (30 + 2 * 3) / 3600
    assert measured["tokens_per_usd"] == pytest.approx(
        measured["tokens_per_second"] / dollars_a_second
    )

    report = command.run_json("plan", GOLDEN / "scenario-1" / "from-a-delta.jsonc")
    sizes = {system["name"]: system["delta_bytes"] for system in report["systems"]}
    delta = command.run_json("inspect", GOLDEN / "delta-1" / "adaptive.delta")
    assert (sizes["dense"], sizes["sparrow"]) == (delta["dense_bytes"], delta["delta_bytes"])
