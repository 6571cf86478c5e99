"""What run.generate() adds to a job with 10,000 open, and how many a second it sustains."""

import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

import sparrowrl
from cluster import Hub, wait_for
from sparrowrl._payloads import rollouts_to_bytes

ACTORS, OPEN_JOBS, SECONDS = 12, 10_000, 20
PROMPT_TOKENS = COMPLETION_TOKENS = 64
RATES = (1000, 2000, 3000)


@contextmanager
def fleet(sleeper: str, job_seconds: float) -> Iterator[sparrowrl.Trainer]:
    draw = random.Random(0)
    rollout = sparrowrl.Rollout(
        prompt_tokens=draw.sample(range(50_000), PROMPT_TOKENS),
        completion_tokens=draw.sample(range(50_000), COMPLETION_TOKENS),
        logprobs=torch.rand(COMPLETION_TOKENS).log().tolist(),
        text="word " * COMPLETION_TOKENS,
        finish_reason="stop",
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="build")))
        (folder / "result").write_bytes(rollouts_to_bytes([rollout]))
        hub = stack.enter_context(Hub(folder / "hub"))
        weights = {"weight": torch.zeros(8)}
        run = stack.enter_context(sparrowrl.Trainer(hub.trainer_url, weights, files={}))
        for number in range(ACTORS):
            line = [sleeper, hub.actor_url, f"actor{number}", folder / "result"]
            actor = stack.enter_context(subprocess.Popen([*line, str(round(1000 * job_seconds))]))
            stack.callback(actor.kill)
        wait_for(lambda: [f["active"] for f in hub.followers().values()] == [0] * ACTORS, "actors")
        yield run


def measure(sleeper: str, rate: int) -> str:
    """Jobs come on a fixed schedule, and one that is late counts from when it was due."""
    job_seconds = OPEN_JOBS / rate
    job = sparrowrl.Job(
        prompt=[*range(PROMPT_TOKENS)], samples=1, max_new_tokens=COMPLETION_TOKENS, seed=0
    )
    ends: dict[int, tuple[float, str]] = {}

    def note(future: Future[sparrowrl.Group]) -> None:
        ends[future.result().index] = time.monotonic(), future.result().actor

    count = OPEN_JOBS + SECONDS * rate
    with fleet(sleeper, job_seconds) as run:
        began = time.monotonic()
        for index in range(count):
            if (early := began + index / rate - time.monotonic()) > 0:
                time.sleep(early)
            turn_of = str(index % (OPEN_JOBS + rate // 2))
            run.generate(job, conversation=turn_of).add_done_callback(note)
        wait_for(lambda: len(ends) == count, "the last jobs")
    # Each of these began while 10,000 were open.
    steady = range(OPEN_JOBS, count)
    added = [1000 * (ends[n][0] - began - n / rate - job_seconds) for n in steady]
    times = sorted(ends[n][0] for n in steady)
    turns = [range(n, count, OPEN_JOBS + rate // 2) for n in range(OPEN_JOBS)]
    stayed = [ends[a][1] == ends[b][1] for each in turns for a, b in itertools.pairwise(each)]
    return (
        f"| {rate:,} | {len(times) / (times[-1] - times[0]):,.0f} | {statistics.median(added):.1f} "
        f"| {statistics.quantiles(added, n=100)[-1]:.0f} | {statistics.mean(stayed):.1%} |"
    )


if __name__ == "__main__":
    print(
        "| Offered a second | Ended a second | Added, median ms | p99 | Turns on the same actor |"
    )
    print("|---" * 5 + "|")
    for each in RATES:
        print(measure(sys.argv[1], each), flush=True)
