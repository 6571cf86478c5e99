"""`sparrow train` with the real TensorBoard and the real W&B, which stays offline."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import command
import sparrowrl
import tiny
from cluster import Hub


def wandb_rows(path):
    """The file has LevelDB's blocks of 32 KiB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            yield {
                each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items
            }


def test_both_get_what_the_logs_have_across_a_resume(tmp_path, monkeypatch):
    for name, value in {
        "SPARROW_PYTHON": sys.executable,
        "WANDB_MODE": "offline",
        "HOME": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    tiny.make_folder(tmp_path / "model")
    (tmp_path / "a.json").write_text(json.dumps(list("abcdefgh")))
    (tmp_path / "b.json").write_text(json.dumps(list("yz")))
    (tmp_path / "own.py").write_text("def size(group, rollout): return len(rollout.text.encode())")
    flags = f"""--model {tmp_path}/model --prompts a.json --eval-prompts b.json --dir run
        --reward own:size --batch-size 2 --group 4 --max-new-tokens 4
        --tensorboard --wandb sums""".split()
    stop = threading.Event()
    with Hub(tmp_path / "hub") as hub, ThreadPoolExecutor(1) as pool:
        pool.submit(sparrowrl.run_actor, hub.actor_url, stop=stop)
        url = (hub.folder / "trainer.url").read_text().strip()
        try:
            for steps in (2, 3):
                command.run(
                    "train", "--hub", url, "--steps", steps, *flags, cwd=tmp_path, timeout=300
                )
        finally:
            stop.set()

    run = tmp_path / "run"
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    files = sorted(run.glob("wandb/offline-run-*/run-*.wandb"))
    rows = [row for path in files for row in wandb_rows(path)]
    assert [each.name for each in files] == [
        f"run-{(run / 'wandb-id').read_text().strip()}.wandb"
    ] * 2
    for log, tag, steps in (
        ("log", "train/entropy", [1, 2, 3]),
        ("eval", "eval/reward", [0, 2, 3]),
    ):
        lines = [json.loads(each) for each in (run / f"{log}.jsonl").read_text().splitlines()]
        expected = pytest.approx({line["step"]: line[tag.split("/")[1]] for line in lines})
        assert [line["step"] for line in lines] == steps
        assert {each.step: each.value for each in board.Scalars(tag)} == expected
        assert {row["step"]: row[tag] for row in rows if tag in row} == expected
    assert len(board.Scalars("train/rewards/size")) == 3
    token = url.removeprefix("sparrow://").partition("@")[0].encode()
    assert not [each for each in run.rglob("*") if each.is_file() and token in each.read_bytes()]
