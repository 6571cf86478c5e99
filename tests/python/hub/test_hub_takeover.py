"""A new publisher takes the run over with a good version or with jobs, and with nothing less."""

import ctypes
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import command
import sparrowrl
from cluster import wait_for
from sparrowrl._binding import abi
from sparrowrl._binding.library import sized
from sync_lab import SMALL, save_steps
from toy_run import PATIENCE_MS, ToyActor, ToyTrainer


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    return save_steps(tmp_path_factory.mktemp("wrong"), {"x": ("F32", (9,)), "y": ("U8", (9,))}, 1)[
        0
    ]


@pytest.fixture
def hub(lab):
    return lab.hub("--max-disk", "2M")


@pytest.fixture
def live(lab, hub, small):
    """A trainer with one version and an open batch."""
    trainer = lab.enter_context(ToyTrainer(hub.trainer_url, "live"))
    trainer.publish(small[0])
    trainer.submit(0, 0, 1)
    wait_for(lambda: hub.status()["batches"], "its batch")
    return trainer


def commit(trainer, checkpoint):
    trainer.publish(checkpoint)
    return newest(trainer)


def newest(trainer):
    version = sized(abi.spw_version)
    trainer.call("wait", PATIENCE_MS, version)
    return version.number


def assert_goes_on(lab, hub, live, checkpoint):
    assert commit(live, checkpoint) == 1
    assert hub.status()["publisher"] == "live"
    actor = lab.enter_context(ToyActor(hub.actor_url, "actor"))
    actor.update()
    actor.finish(actor.take())
    assert live.collect(0, PATIENCE_MS)


def assert_locked_out(trainer):
    with pytest.raises(sparrowrl.DeniedError, match="taken over"):
        trainer.collect(0, PATIENCE_MS)


def open_parts(lab, hub):
    options = {"parts": 2, "session": 1 << 40}
    parts = [lab.enter_context(ToyTrainer(hub.trainer_url, part=i, **options)) for i in range(2)]
    assert [newest(part) for part in parts] == [0, 0]
    return parts


def send_half(part, index, **options):
    tensor = abi.spw_tensor(b"w", b"U8", (ctypes.c_uint64 * 1)(2), 1)
    part.call("begin", tensor, 1, sized(abi.spw_publish_options, **options))
    part.call("put", b"w", index, b"x", 1)
    part.call("end")


def test_the_wrong_model_takes_nothing_over(lab, hub, live, small, wrong):
    # There are more attempts than the hub remembers publishers.
    for _ in range(17):
        assert "lacks 3" in command.failure("publish", wrong, "--hub", hub.trainer_url)
    with pytest.raises(sparrowrl.SparrowError, match="lacks 3"):
        sparrowrl.Trainer(hub.trainer_url, {"w": torch.ones(4)}, files={})
    assert_goes_on(lab, hub, live, small[1])


def test_jobs_for_a_version_that_the_hub_refuses_take_nothing_over(lab, hub, live, small):
    [huge] = save_steps(lab.folder, SMALL | {"d": ("BF16", (2048, 1024))}, 1)
    with ToyTrainer(hub.trainer_url) as other:
        with pytest.raises(sparrowrl.RefusedError, match="disk limit"):
            commit(other, huge)
        other.submit(0, 1, 5)
        newest(other)
    assert_goes_on(lab, hub, live, small[1])


def test_a_sharded_publisher_takes_over_only_with_a_good_version(lab, hub, live):
    parts = open_parts(lab, hub)
    send_half(parts[0], 0)
    parts[0].submit(7, 1, 1)
    send_half(parts[1], 1)
    for part in parts:
        with pytest.raises(sparrowrl.RefusedError, match="lacks 3"):
            newest(part)
    assert [newest(part) for part in parts] == [0, 0]
    status = hub.status()
    assert status["publisher"] == "live" and [each["number"] for each in status["batches"]] == [0]

    for index, part in enumerate(parts):
        send_half(part, index, allow_removal=True)
    assert [newest(part) for part in parts] == [1, 1]
    assert_locked_out(live)
    assert [each["number"] for each in hub.status()["batches"]] == [7]


def test_a_restart_changes_neither_who_has_the_run_nor_who_may_take_it(
    lab, hub, live, small, wrong
):
    command.failure("publish", wrong, "--hub", hub.trainer_url)
    other = lab.enter_context(ToyTrainer(hub.trainer_url, "other"))
    newest(other)
    hub.kill()
    hub.start()
    hub.wait_for_log("live joined", times=2)
    assert hub.status()["publisher"] == "live"
    assert commit(other, small[1]) == 1
    assert_locked_out(live)


def test_a_good_version_gets_in_beside_a_trainer_that_never_pauses(lab, hub, live, small, wrong):
    def publish_without_pause():
        for checkpoint in itertools.cycle(small[:2]):
            live.publish(checkpoint)

    idle = lab.enter_context(sparrowrl.Publisher(hub.trainer_url, timeout=60))
    with pytest.raises(sparrowrl.SparrowError, match="lacks 3"):
        idle.publish(wrong)
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(publish_without_pause)
        try:
            # A refused publisher that stays open holds nobody up for long, and then falls behind.
            wait_for(lambda: hub.status()["version"]["number"] > 3, "the trainer to go on")
            number = idle.publish(small[5])
            assert idle.wait().number == number
            assert isinstance(busy.exception(60), sparrowrl.DeniedError)
        finally:
            live.handle.close()
    lab.assert_exports(hub, number, small[5])
    assert hub.status()["version"]["number"] == number


def test_jobs_take_the_run_over_and_their_trainer_sees_the_actors_first(lab, hub, live):
    actor = lab.enter_context(ToyActor(hub.actor_url, "actor"))
    actor.update()
    actor.take()
    other = lab.enter_context(ToyTrainer(hub.trainer_url))
    state = sized(abi.spw_job_state)
    wait_for(lambda: other.call("get_job_state", state) or state.ready_actors, "the actor")
    other.submit(3, 0, 1)
    assert_locked_out(live)
    wait_for(lambda: [each["number"] for each in hub.status()["batches"]] == [3], "its batch")


def test_an_upload_that_gave_way_to_a_refused_version_is_sent_again(lab, hub, live, wrong):
    parts = open_parts(lab, hub)
    parts[0].submit(0, 0, 1)
    assert_locked_out(live)
    send_half(parts[0], 0, allow_removal=True)
    wait_for(lambda: hub.status()["phase"] == "upload", "half an upload")
    command.failure("publish", wrong, "--hub", hub.trainer_url)
    assert "it gave way to another publisher" in hub.log
    send_half(parts[1], 1, allow_removal=True)
    assert [newest(part) for part in parts] == [1, 1]


def test_a_refused_version_takes_nothing_over_when_it_is_offered_again(lab, hub, live, small):
    [huge] = save_steps(lab.folder, SMALL | {"d": ("BF16", (2048, 1024))}, 1)
    other = lab.enter_context(ToyTrainer(hub.trainer_url, "other"))
    for number in (1, 2):
        with pytest.raises(sparrowrl.RefusedError, match="disk limit"):
            commit(other, huge)
        other.submit(number, number, 1)
        newest(other)
        assert commit(live, small[number]) == number
    assert hub.status()["publisher"] == "live"


def test_a_replaced_trainers_task_keeps_no_actor_from_the_next(lab, hub, small):
    with ToyTrainer(hub.trainer_url, task="old") as old:
        old.publish(small[0])
        old.submit(0, 0, 1)
        wait_for(lambda: hub.status()["task"] == "old", "its task")
    new = lab.enter_context(ToyTrainer(hub.trainer_url, task="new"))
    commit(new, small[1])
    lab.enter_context(ToyActor(hub.actor_url, "actor", task="new")).update()
    state = sized(abi.spw_job_state)
    wait_for(lambda: new.call("get_job_state", state) or state.ready_actors, "the actor")
    assert "gets no jobs" not in hub.log
