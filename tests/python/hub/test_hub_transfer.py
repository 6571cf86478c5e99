"""Versions on their way to followers: streams, relays and catching up."""

import signal
import socket

import pytest

import command
from cluster import free_port, wait_for
from sync_lab import assert_same, stored, wait_for_follower


def anchor_bytes(hub):
    return stored(hub, 0, "anchor").stat().st_size


def test_streams_persist_and_the_hub_measures_each_follower(lab, large):
    hub = lab.hub()
    proxy = lab.proxy(hub.port)
    follower = lab.follow("f", proxy.url(hub.folder / "actor.url"))
    wait_for_follower(hub, "f", streams=8)
    for number, step in enumerate(large[:3]):
        assert hub.publish(step)["digest"] == command.digest(step)
        lab.assert_reaches(follower, number, step)
    assert len(proxy.links) == 1 + 8
    assert sum(link.down > 32768 for link in proxy.links) > 4
    status = wait_for_follower(hub, "f", active=2)
    assert status["bytes_per_second"] > 0 and status["round_trip_seconds"] > 0


def test_a_stalled_streams_pieces_move_to_the_others(lab, large):
    hub = lab.hub()
    proxy = lab.proxy(hub.port)
    follower = lab.follow("f", proxy.url(hub.folder / "actor.url"), "--streams", 4)
    wait_for_follower(hub, "f", streams=4)
    proxy.links[1].stalled = proxy.links[3].stalled = True
    hub.publish(large[0])
    lab.assert_reaches(follower, 0, large[0])
    assert len(proxy.links) == 1 + 4, "it waited for the streams to be replaced"


def test_followers_share_the_cap_on_streams(lab, small):
    hub = lab.hub("--max-streams", 6)
    first = lab.follow("a", hub.actor_url)
    wait_for_follower(hub, "a", streams=6)
    others = [lab.follow(name, hub.actor_url) for name in "bc"]
    for name in "abc":
        wait_for_follower(hub, name, streams=2)
    hub.publish(small[0])
    for follower in (first, *others):
        lab.assert_reaches(follower, 0, small[0])
    for follower in others:
        follower.stop()
    wait_for_follower(hub, "a", streams=6)


def start_relay(lab, hub, name="relay"):
    """A relay that its region dials through a proxy, as with a mapped port."""
    proxy = lab.proxy(free_port())
    addresses = ["--relay", f"127.0.0.1:{proxy.target}", "--advertise", f"127.0.0.1:{proxy.port}"]
    relay = lab.follow(name, hub.actor_url, "--region", "west", *addresses)
    wait_for_follower(hub, name)
    return relay, proxy


def test_a_version_leaves_the_hub_once_a_region(lab, large):
    hub = lab.hub()
    relay, _ = start_relay(lab, hub)
    region = [relay, *(lab.follow(name, hub.actor_url, "--region", "west") for name in "ab")]
    elsewhere = lab.follow("far", hub.actor_url, "--region", "east")
    for name in "ab":
        wait_for_follower(hub, name, relay="relay")
    for number, step in enumerate(large[:2]):
        hub.publish(step)
        for follower in (*region, elsewhere):
            lab.assert_reaches(follower, number, step)
    sent = {name: status["sent_bytes"] for name, status in hub.followers().items()}
    assert sent["a"] == sent["b"] == 0
    assert min(sent["relay"], sent["far"]) > anchor_bytes(hub)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_those_who_lose_a_relay_keep_what_they_have(lab, large, how):
    hub = lab.hub(steps=large[:1])
    relay, proxy = start_relay(lab, hub)
    relay.wait_for_version(0)
    proxy.limit = anchor_bytes(hub) * 0.6
    follower = lab.follow("f", hub.actor_url, "--region", "west")
    proxy.wait_until_held()
    relay.process.send_signal(how)
    lab.assert_reaches(follower, 0, large[0])
    assert hub.followers()["f"]["sent_bytes"] < anchor_bytes(hub) * 0.7


def test_a_second_relay_takes_over(lab, small):
    hub = lab.hub()
    first, _ = start_relay(lab, hub, "first")
    start_relay(lab, hub, "second")
    follower = lab.follow("f", hub.actor_url, "--region", "west")
    wait_for_follower(hub, "second", relay="first")
    wait_for_follower(hub, "f", relay="first")
    first.kill()
    wait_for_follower(hub, "f", relay="second")
    hub.publish(small[0])
    lab.assert_reaches(follower, 0, small[0])
    assert hub.followers()["f"]["sent_bytes"] == 0


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_an_unreachable_relay_means_the_hub_serves(lab, small, listening):
    hub = lab.hub(steps=small[:1])
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        if listening:
            nobody.listen()
        addresses = [
            "--relay",
            "127.0.0.1:0",
            "--advertise",
            f"127.0.0.1:{nobody.getsockname()[1]}",
        ]
        lab.follow("relay", hub.actor_url, "--region", "west", *addresses).wait_for_version(0)
        follower = lab.follow("f", hub.actor_url, "--region", "west")
        lab.assert_reaches(follower, 0, small[0])
    assert "leaving the relay" in follower.log


def test_the_hub_serves_what_a_relay_no_longer_has(lab, small):
    hub = lab.hub(steps=small[:2])
    addresses = ["--relay", "127.0.0.1:0", "--seed", small[1]]
    lab.follow("relay", hub.actor_url, "--region", "west", *addresses).wait_for_version(1)
    follower = lab.follow("f", hub.actor_url, "--region", "west")
    lab.assert_reaches(follower, 1, small[1])
    assert hub.followers()["f"]["relay"] == "relay"


def test_a_seed_or_a_restart_needs_only_deltas(lab, large):
    hub = lab.hub(steps=large[:2])
    follower = lab.follow("f", hub.actor_url, "--seed", large[0])
    lab.assert_reaches(follower, 1, large[1])
    assert "version 0" not in follower.log
    assert hub.followers()["f"]["sent_bytes"] < anchor_bytes(hub) / 10
    follower.kill()
    hub.publish(large[2])
    proxy = lab.proxy(hub.port)
    url = proxy.url(hub.folder / "actor.url")
    command.run("follow", "--dir", follower.folder, "--hub", url, "--until", 2)
    assert_same(follower.current, large[2])
    assert proxy.down < anchor_bytes(hub) / 10


@pytest.mark.parametrize("fault", ["killed", "cut"])
def test_a_download_resumes(lab, large, fault):
    hub = lab.hub(steps=large[:1])
    proxy = lab.proxy(hub.port)
    proxy.limit = anchor_bytes(hub) * 0.7
    follower = lab.follow("f", proxy.url(hub.folder / "actor.url"), "--streams", 1)
    proxy.wait_until_held()
    download = follower.folder / ".download"
    wait_for(lambda: download.stat().st_size > anchor_bytes(hub) * 0.6, "the pieces to be written")
    if fault == "killed":
        follower.kill()
    proxy.cut()
    proxy.release()
    if fault == "killed":
        follower.start()
    lab.assert_reaches(follower, 0, large[0])
    assert proxy.down < anchor_bytes(hub) * 1.2
    assert not download.exists()


def test_an_upload_resumes(lab, large):
    hub = lab.hub()
    proxy = lab.proxy(hub.port)
    proxy.up_limit = 4e6
    url = proxy.url(hub.folder / "trainer.url")
    publisher = lab.start("publish", "publish", large[0], "--hub", url, "--streams", 1)
    incoming = hub.folder / "versions" / "incoming"
    wait_for(lambda: incoming.exists() and incoming.stat().st_size > 3.7e6, "pieces to be written")
    proxy.cut()
    proxy.release()
    assert publisher.wait() == 0, publisher.log
    assert proxy.up < anchor_bytes(hub) + 2e6
    lab.assert_exports(hub, 0, large[0])


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


IPV6 = pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="there is no IPv6"))


@pytest.mark.parametrize("host", ["localhost", IPV6])
def test_host_names_and_ipv6(lab, small, host):
    hub = lab.hub(host=host)
    assert f"@{host}:{hub.port}/" in (hub.folder / "actor.url").read_text()
    lab.follow("relay", hub.actor_url, "--region", "west", "--relay", f"{host}:0")
    follower = lab.follow("f", hub.actor_url, "--region", "west")
    wait_for_follower(hub, "f", relay="relay")
    hub.publish(small[0])
    lab.assert_reaches(follower, 0, small[0])
    assert hub.followers()["f"]["sent_bytes"] == 0


def test_the_advertised_address_can_differ_from_the_bound_one(lab, small):
    proxy = lab.proxy(free_port())
    hub = lab.hub("--advertise", f"127.0.0.1:{proxy.port}", port=proxy.target, steps=small[:1])
    lab.assert_exports(hub, 0, small[0])
    assert min(proxy.up, proxy.down) > anchor_bytes(hub)
