"""The hub's HTTP side: its routes, who may read them, and its limits."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import urllib.parse

import pytest

import command
from browser import Browser
from cluster import wait_for
from sync_lab import wait_for_follower
from toy_run import TOKENS_A_JOB, ToyActor, ToyTrainer

ROUTES = ["/", "/status.json", "/metrics", "/healthz", "/page/timeline.json"]
MANUAL = command.ROOT / "docs/reference/watching.md"
# Markup, a label's end, a format, a new line, a terminal's escape, and a change of direction.
ODD_NAME = '<img src=x onerror=alert(1)>"}\\ %s\n\x1b[2J\u202e雀'
ODD_SHOWN = '<img src=x onerror=alert(1)>"}\\ %s??[2J???雀'


def port_of(hub):
    return urllib.parse.urlsplit(hub.status()["page"]).port


def get(port, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request(method, path, headers=headers)
        response = client.getresponse()
        return response.status, response.read().decode()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def checked_metrics(port):
    status, text = get(port, "/metrics")
    line = [command.ROOT / "build/tools/promtool", "check", "metrics"]
    assert line[0].exists(), "run make watch-tools"
    checked = subprocess.run(line, input=text, capture_output=True, text=True, timeout=60)
    assert (status, checked.returncode, checked.stdout + checked.stderr) == (200, 0, "")
    samples = [line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#"]
    assert len(dict(samples)) == len(samples), "a series is there twice"
    return {series: float(value) for series, value in samples}


def test_metrics_pass_promtool_and_the_manual_has_every_name(lab, small):
    hub = lab.hub()
    port = port_of(hub)
    assert checked_metrics(port)["sparrow_publisher_connected"] == 0

    trainer = lab.enter_context(ToyTrainer(hub.trainer_url))
    trainer.publish(small[0])
    actor, _twin = (lab.enter_context(ToyActor(hub.actor_url, "gpu")) for _ in range(2))
    trainer.submit(0, 0, 3)
    actor.update()
    actor.call("fail_job", actor.take(), b"once")
    for _ in range(3):
        actor.finish(actor.take())
    assert trainer.collect(0, 60_000)
    wait_for(lambda: [each["staged"] for each in hub.status()["followers"]] == [0, 0], "both")

    metrics, status = checked_metrics(port), json.loads(get(port, "/status.json")[1])
    busy, idle = sorted(status["followers"], key=lambda each: -each["accepted"])
    labels = 'name="{name}",id="{id}",region=""'.format
    expected = {
        "sparrow_version": 0,
        "sparrow_version_delta_bytes": status["version"]["delta_bytes"],
        "sparrow_followers": 2,
        'sparrow_jobs{state="done"}': 3,
        "sparrow_tokens_accepted_total": 3 * TOKENS_A_JOB,
        'sparrow_leases_lost_total{reason="failed"}': 1,
        f"sparrow_follower_results_accepted_total{{{labels(**busy)}}}": 3,
        f'sparrow_follower_behind{{{labels(**idle)},reason="activating"}}': 1,
    }
    assert expected.items() <= metrics.items()

    documented = set(re.findall(r"`([\w-]+)[`{]", MANUAL.read_text()))
    names = set(re.findall(r"# TYPE (\w+)", get(port, "/metrics")[1]))
    assert names == {name for name in documented if name.startswith("sparrow_")}
    parts = [status["version"], status["bottleneck"], status["total_seconds"], *status["batches"]]
    assert set().union(status, idle, idle["behind"], *parts) <= documented
    assert {*status, "may_publish"} == hub.status().keys()


def test_on_loopback_it_needs_no_token_but_a_loopback_name(hub):
    port = port_of(hub)
    assert hub.status()["page"] == f"http://127.0.0.1:{port}/"
    assert get(port, "/healthz") == (200, "ok\n")
    assert get(port, "/", "HEAD") == (200, "")
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1", "[::1]:1"):
        assert get(port, "/metrics", Host=host)[0] == 200
    for host in ("other.example", "127.0.0.1.example", "localhost.example:80", "x" * 999):
        assert {get(port, route, Host=host)[0] for route in ROUTES} == {403}
    assert get(port, "/tokens.json")[0] == get(port, "/../tokens.json")[0] == 404
    assert get(port, "/status.json", "POST")[0] == 405
    assert not (hub.folder / "status.token").exists()


def test_elsewhere_it_needs_a_token_that_only_reads(lab):
    hub = lab.hub("--http", "0.0.0.0:0")
    port, file = port_of(hub), hub.folder / "status.token"
    token, actors = file.read_text().strip(), (hub.folder / "actor.url").read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    for route in ROUTES:
        for wrong in ("", token[:-1], token + "0", actors[10:42]):
            assert get(port, f"{route}?token={wrong}")[0] == 401
            assert get(port, route, Authorization=f"Bearer {wrong}")[0] == 401
        assert get(port, f"{route}?token={token}")[0] == 200
        assert get(port, route, Authorization=f"Bearer {token}", Host="hub.example")[0] == 200
    assert token not in hub.log + json.dumps(hub.status())
    assert "token" in command.failure(
        "status", "--hub", actors.replace(actors[10:42], token).strip()
    )

    command.run("rotate", "status", "--dir", hub.folder)
    assert get(port, f"/?token={token}")[0] == 401
    token = file.read_text().strip()
    command.run("backup", "--dir", hub.folder, "-o", lab.folder / "copy")
    restored = lab.hub("--http", "0.0.0.0:0", name="copy")
    assert get(port, f"/?token={token}")[0] == get(port_of(restored), f"/?token={token}")[0] == 200


def test_two_hubs_both_start_and_a_failed_start_leaves_no_folder(lab):
    first, second = lab.hub(name="first"), lab.hub(name="second")
    assert port_of(first) != port_of(second) and get(port_of(second), "/healthz")[0] == 200

    (lab.folder / "old").mkdir()
    page, own = f"127.0.0.1:{port_of(first)}", f"127.0.0.1:{first.port}"
    for folder in ("new/run/", "old", "first"):
        start = ["hub", "--dir", folder, "--listen"]
        for rest in ([own], ["127.0.0.1:0", "--http", page]):
            message = command.failure(*start, *rest, cwd=lab.folder)
            assert ("another" if folder == "first" else "cannot listen on") in message
    command.failure("follow", "--dir", "new/model", "--hub", "nonsense", cwd=lab.folder)
    assert not (lab.folder / "new").exists() and (lab.folder / "old").is_dir()
    assert (first.folder / "tokens.json").exists()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /healthz HTTP/1.0\n\n", 200),
        (b"\r\n\r\n", 400),
        (b"GET\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (b"GET / HTTP/1.1\r\nCookie: " + b"x" * 100_000, 431),
    ],
    ids=["bare", "empty", "short", "tls", "long"],
)
def test_odd_requests_get_an_answer(hub, request_bytes, status):
    with connect(port_of(hub)) as client:
        client.sendall(request_bytes)
        assert client.recv(100).startswith(b"HTTP/1.1 %d " % status)


def test_idle_clients_hold_up_neither_the_hub_nor_other_readers(lab, small):
    hub = lab.hub()
    port = port_of(hub)
    idlers = [lab.enter_context(connect(port)) for _ in range(40)]
    for idler in idlers:
        idler.sendall(b"GET / HTTP/1.1\r\n")
    assert hub.publish(small[0])["version"] == 0
    assert get(port, "/healthz")[0] == 200
    assert idlers[0].recv(1) == b""
    lab.enter_context(connect(port))
    hub.stop()


@pytest.mark.parametrize("log", ["text", "json"])
def test_a_name_stays_text_in_metrics_logs_and_the_terminal(lab, log):
    hub = lab.hub("--log", log)
    for name in (ODD_NAME, "plain"):
        lab.enter_context(ToyActor(hub.actor_url, name, region=name))
    odd = wait_for_follower(hub, ODD_NAME)
    wait_for_follower(hub, "plain")

    label = ODD_SHOWN.replace("\\", "\\\\").replace('"', '\\"')
    series = f'sparrow_follower_leases{{name="{label}",id="{odd["id"]}",region="{label}"}}'
    assert series in checked_metrics(port_of(hub))

    lines = hub.log.splitlines()
    if log == "json":
        lines = ["{time} {message}".format(**json.loads(line)) for line in lines]
    messages = [re.fullmatch(r"[\d-]{10}T[\d:.]{12}Z (.*)", line)[1] for line in lines]
    assert f"{ODD_SHOWN} joined from 127.0.0.1 as a follower" in messages

    rows = command.run("status", "--hub", hub.actor_url).stdout.splitlines()[-2:]
    odd_row, plain_row = sorted(rows)
    assert odd_row.startswith(f"{ODD_SHOWN}  {ODD_SHOWN}  hub") and odd_row.isprintable()
    assert odd_row.index("hub") + 2 == plain_row.index("hub")  # each 雀 takes two columns


def test_the_page_shows_a_run_live_in_chromium(lab, small):
    hub = lab.hub("--http", "0.0.0.0:0")
    page, token = hub.status()["page"], (hub.folder / "status.token").read_text().strip()
    browser = lab.enter_context(Browser(lab.folder / "browser"))
    browser.open(f"{page}?token={token}")
    wait_for(lambda: browser.each("#verdict") == ["Stopped: no trainer"], "the empty page")

    actors = [lab.enter_context(ToyActor(hub.actor_url, n, region=n)) for n in (ODD_NAME, "spot")]
    for actor in actors:
        actor.keep(lambda actor=actor: actor.serve(0.1, 0.05))
    trainer = lab.enter_context(ToyTrainer(hub.trainer_url, lease_ms=2000))
    trainer.keep(lambda: trainer.train(small, jobs=6, seconds=0.2))

    def bars():
        rows = browser.each("#timeline .lanes", "innerHTML")
        kinds = [set(re.findall(r'class="(?:thin )?([\w-]+)"', row)) for row in rows]
        return dict(zip(browser.each("#timeline .name"), kinds, strict=False))

    def draws_all():
        drawn = bars()
        return {"training", "upload", "waits"} <= drawn.get("trainer", set()) and all(
            {"transfer", "staged", "generation"} <= drawn.get(name, set())
            for name in (ODD_NAME, "spot")
        )

    wait_for(draws_all, "a timeline with every kind of work")
    assert browser.each("#fleet td").count(ODD_NAME) == 2 and browser.each("img") == []
    wait_for(lambda: len(browser.each("#bytes .column")) > 1, "a delta")
    dense, delta = browser.each("#bytes .column:last-child :not(.dim)", "offsetHeight")
    assert dense > delta > 0
    assert browser.each("#learning", "hidden") == [True]
    # A long run's curve is thinned by averaging, and a resumed one replaces the steps it repeats.
    for step in (*range(1, 1501), *range(601, 1001)):
        trainer.call("plot", 0, step, step % 2)
    trainer.call("plot", 1, 500, 0.25)
    note = "reward 0 at step 1000, evaluation 0.25 at step 500"
    wait_for(lambda: browser.each("#curves-note") == [note], "the curves")
    points = browser.each("#curves .rewards", "getAttribute('points')")[0].split()
    assert (len(points), len({each.split(",")[1][:5] for each in points})) == (125, 1)
    assert browser.each("#curves .dot.evaluation", "title") == ["step 500: 0.25"]
    actors[1].handle.close()
    wait_for(lambda: browser.each("#timeline .left") == ["spot"], "the actor to have left")

    assert browser.heard("Runtime.exceptionThrown") == browser.heard("Log.entryAdded") == []
    fetched = {each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")}
    assert fetched == {page + rest for rest in (f"?token={token}", "status.json", ROUTES[-1][1:])}
    assert browser.screenshot().startswith(b"\x89PNG")
    hub.kill()
    wait_for(lambda: "no answer from the hub" in browser.each("#link")[0], "the page to say so")
