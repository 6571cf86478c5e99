"""Who gets in, what the others are told, and how little strangers can take."""

import contextlib
import signal
import socket
import ssl
import struct
import time
from pathlib import Path

import pytest

import command
from cluster import Process, free_port, wait_for
from sync_lab import wait_for_follower

HELLO, WELCOME, DENY, UPLOAD, SUBMIT = 1, 2, 3, 19, 40


def one_line(*arguments):
    message = command.failure(*arguments)
    assert message.startswith("sparrow: ") and message.count("\n") == 1, message
    return message


def clients(lab, checkpoint):
    return [
        ["status"],
        ["publish", checkpoint],
        ["follow", "--dir", lab.folder / "model"],
        ["export", 0, "-o", lab.folder / "out"],
    ]


def other_digit(url, at):
    return url[:at] + ("0" if url[at] != "0" else "1") + url[at + 1 :]


def test_each_client_names_what_is_wrong_with_its_url(lab, small):
    hub = lab.hub()
    url = (hub.folder / "trainer.url").read_text().strip()
    faults = {
        other_digit(url, 10): "the token in the URL is wrong",
        other_digit(url, len(url) - 1): "certificate is not the one in the URL",
        url.replace(f":{hub.port}/", f":{free_port()}/"): "cannot reach the hub",
        url[:-1]: "fingerprint",
        f"@{lab.folder / 'missing.url'}": "missing.url",
    }
    for wrong, words in faults.items():
        timeout = 0.2 if "reach" in words else 60
        for client in clients(lab, small[0]):
            message = one_line(*client, "--hub", wrong, "--timeout", timeout)
            assert words in message and url[12:42] not in message
    assert url[10:42] not in one_line("publish", url, "--hub", hub.trainer_url)
    assert not (lab.folder / "out").exists()


def test_a_port_or_a_folder_in_use_is_an_error(lab):
    hub = lab.hub()
    taken = f"127.0.0.1:{hub.port}"
    assert "already in use" in one_line("hub", "--dir", lab.folder / "other", "--listen", taken)
    assert "another Sparrow" in one_line("hub", "--dir", hub.folder, "--listen", "127.0.0.1:0")
    relay = ["follow", "--dir", lab.folder / "m", "--region", "r", "--relay", taken]
    assert "already in use" in one_line(*relay, "--hub", hub.actor_url)


def test_secrets_are_private_and_the_same_after_a_restart(lab):
    hub = lab.hub()
    files = [hub.folder / name for name in ("trainer.url", "actor.url", "tokens.json", "hub.pem")]
    before = [path.read_bytes() for path in files]
    hub.kill()
    hub.start()
    assert [path.read_bytes() for path in files] == before
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


def dial(hub, newest=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = newest
    return context.wrap_socket(socket.create_connection(("127.0.0.1", hub.port), timeout=60))


def frame(kind, body):
    return struct.pack("<IB", len(body), kind) + body


def follower_hello(hub, protocol=1):
    token = bytes.fromhex((hub.folder / "actor.url").read_text()[10:42])
    return frame(HELLO, bytes([protocol, 2]) + token + b"anyeight" + b"\0\1" + b"\1x\0\0")


def answer_until_closed(connection):
    answer = b""
    with connection, contextlib.suppress(ConnectionError, ssl.SSLError):
        while data := connection.recv(4096):
            answer += data
    return answer


def test_an_actor_can_neither_publish_nor_submit(lab, small):
    hub = lab.hub()
    assert "actor's token cannot publish" in one_line("publish", small[0], "--hub", hub.actor_url)
    for kind in (UPLOAD, SUBMIT):
        connection = dial(hub)
        connection.sendall(follower_hello(hub))
        assert connection.recv(5) == frame(WELCOME, b"")
        connection.sendall(frame(kind, bytes(32)))
        answer_until_closed(connection)
        hub.wait_for_log(f"a message of type {kind} came where none is allowed")
    assert hub.status()["version"] is None and hub.status()["batches"] == []


def test_only_tls_1_3_and_a_hello_of_this_protocol_get_an_answer(lab):
    hub = lab.hub()
    with pytest.raises(ssl.SSLError):
        dial(hub, ssl.TLSVersion.TLSv1_2)
    plain = socket.create_connection(("127.0.0.1", hub.port), timeout=60)
    plain.sendall(follower_hello(hub))
    assert frame(WELCOME, b"") not in answer_until_closed(plain)
    for nonsense in (struct.pack("<IB", 1 << 20, HELLO), frame(UPLOAD, bytes(32))):
        connection = dial(hub)
        connection.sendall(nonsense)
        assert answer_until_closed(connection) == b""
    connection = dial(hub)
    connection.sendall(follower_hello(hub, protocol=2))
    answer = answer_until_closed(connection)
    assert answer[4] == DENY and b"it speaks protocol 1" in answer
    assert hub.followers() == {}


def test_idle_strangers_neither_pile_up_nor_keep_clients_out(lab, small):
    hub = lab.hub()
    descriptors = Path(f"/proc/{hub.process.pid}/fd")
    before = len(list(descriptors.iterdir()))
    for _ in range(200):
        lab.enter_context(socket.create_connection(("127.0.0.1", hub.port)))
    hub.publish(small[0])
    assert len(list(descriptors.iterdir())) <= before + 128 + 16
    lab.assert_exports(hub, 0, small[0])


def test_rotation_locks_out_the_old_token_alone(lab, small):
    hub = lab.hub(steps=small[:1])
    old = (hub.folder / "actor.url").read_text().strip()
    trainer = (hub.folder / "trainer.url").read_text()
    stale, reading = lab.follow("stale", old), lab.follow("reading", hub.actor_url)
    for follower in (stale, reading):
        follower.wait_for_version(0)
    said = command.run("rotate", "actor", "--dir", hub.folder)
    assert (hub.folder / "actor.url").read_text()[10:42] not in said.stdout + said.stderr
    assert stale.wait() == 1 and "rotated" in stale.log
    assert "rotated" in one_line("status", "--hub", old)
    assert (hub.folder / "trainer.url").read_text() == trainer
    hub.publish(small[1])
    lab.assert_reaches(reading, 1, small[1])
    assert old[10:42] not in hub.log + stale.log + reading.log


def test_damaged_tokens_are_not_quoted(lab):
    hub = lab.hub()
    hub.stop()
    tokens = hub.folder / "tokens.json"
    tokens.write_text(tokens.read_text().replace('": "', '": x"'))
    message = one_line("hub", "--dir", hub.folder, "--listen", "127.0.0.1:0")
    assert message.endswith("tokens.json is damaged, or from a newer Sparrow\n")


def test_ctrl_c_ends_each_wait(lab, small):
    hub = lab.hub(steps=small[:1])
    for client in clients(lab, small[0]):
        proxy = lab.proxy(hub.port)
        proxy.limit = 0
        url = proxy.url(hub.folder / "trainer.url")
        process = lab.start(client[0], *client, "--hub", url, "--timeout", 600)
        wait_for(proxy.open_links, "it to dial")
        process.process.send_signal(signal.SIGINT)
        assert process.wait() == (0 if client[0] == "follow" else -signal.SIGINT)
    assert not list(lab.folder.glob(".sparrow-draft-*"))


def test_waits_end_at_the_timeout(lab, small):
    hub = lab.hub(steps=small[:1])
    follow = ["follow", "--dir", lab.folder / "m", "--hub", hub.actor_url, "--timeout", 2]
    assert "version 5 has not come" in command.run(*follow, "--until", 5, status=1).stderr
    follower = lab.follow("f", hub.actor_url, "--timeout", 2)
    wait_for_follower(hub, "f")
    hub.kill()
    assert follower.wait() == 1 and "cannot reach the hub" in follower.log


def test_a_client_may_start_just_before_the_hub_has_written_its_url(hub, tmp_path):
    late = tmp_path / "late.url"
    with Process(tmp_path / "status.log", "status", "--hub", f"@{late}") as status:
        time.sleep(0.1)
        (hub.folder / "actor.url").rename(late)
        assert status.wait() == 0, status.log


def test_flags_that_need_another_are_wrong_usage(tmp_path, monkeypatch):
    monkeypatch.delenv("SPARROW_HUB", raising=False)
    follow = ["follow", "--dir", tmp_path / "model"]
    assert "--hub" in command.failure(*follow, status=2)
    assert "--region" in command.failure(*follow, "--hub", "@x", "--relay", "a:1", status=2)
    assert "--relay" in command.failure(*follow, "--hub", "@x", "--advertise", "a:1", status=2)
    assert not (tmp_path / "model").exists()
