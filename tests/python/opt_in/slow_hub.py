"""Tests that wait out the real timeouts. `make test-slow` runs them."""

import signal
import socket
import threading
import time

import command
from cluster import wait_for
from hub.test_hub_access import answer_until_closed, dial, frame
from sync_lab import stored, wait_for_follower
from toy_run import PATIENCE_MS, ToyTrainer


def test_strangers_are_dropped_however_they_idle(lab):
    hub = lab.hub()
    silent = socket.create_connection(("127.0.0.1", hub.port), timeout=60)
    secured = dial(hub)
    secured.sendall(frame(0, b""))
    assert answer_until_closed(silent) == b""
    assert set(answer_until_closed(secured)) <= {0}


def test_both_ends_notice_a_silent_partition(lab, small):
    hub = lab.hub(steps=small[:1])
    proxy = lab.proxy(hub.port)
    follower = lab.follow("f", proxy.url(hub.folder / "actor.url"))
    wait_for_follower(hub, "f", active=0, streams=8)
    frozen = lab.follow("frozen", hub.actor_url)
    frozen.wait_for_version(0)
    frozen.process.send_signal(signal.SIGSTOP)
    for link in proxy.links:
        link.stalled = True
    hub.publish(small[1])
    lab.assert_reaches(follower, 1, small[1])
    assert "no answer for" in follower.log
    hub.wait_for_log("frozen left: no answer for")
    frozen.process.send_signal(signal.SIGCONT)
    lab.assert_reaches(frozen, 1, small[1])


def test_a_frozen_hub_is_given_up_by_default(lab, small):
    hub = lab.hub()
    hub.process.send_signal(signal.SIGSTOP)
    assert "cannot reach the hub" in command.failure("publish", small[0], "--hub", hub.trainer_url)


def test_a_chain_of_small_deltas_gets_an_anchor(lab, large):
    hub = lab.hub(steps=large[:1])
    for _ in range(128):
        hub.publish(large[0], "--seed", large[0], "--streams", 1)
    wait_for(stored(hub, 128, "anchor").exists, "the anchor")
    assert len(list((hub.folder / "versions").glob("*.anchor"))) == 2


def test_a_status_answer_outlasts_a_slow_link(lab):
    hub = lab.hub()
    proxy = lab.proxy(hub.port)
    proxy.limit = 1  # lets the handshake through, and holds the answer
    release = threading.Timer(8, proxy.release)
    release.start()
    status = command.run_json("status", "--hub", proxy.url(hub.folder / "actor.url"))
    release.join()
    assert (status["followers"], len(proxy.links)) == ([], 1)


def test_a_publisher_that_only_watches_does_not_cut_a_long_upload(lab, large):
    def watch():
        while True:
            watcher.tries("wait", 50, None)
            time.sleep(0.05)

    hub = lab.hub()
    proxy = lab.proxy(hub.port)
    live = lab.enter_context(ToyTrainer(proxy.url(hub.folder / "trainer.url"), "live"))
    live.call("wait", PATIENCE_MS, None)
    watcher = lab.enter_context(ToyTrainer(hub.trainer_url, "watcher"))
    watcher.keep(watch)
    proxy.up_limit = proxy.up + 100_000
    live.publish(large[0])
    for _ in range(90):
        time.sleep(0.5)
        proxy.up_limit += 40_000
    assert hub.status()["phase"] == "upload"
    proxy.release()
    live.call("wait", PATIENCE_MS, None)
    assert "gave way" not in hub.log and hub.status()["version"]["number"] == 0
