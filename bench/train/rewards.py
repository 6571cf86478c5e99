"""What 512 rewards of half a second add to a batch, through a real hub and an instant engine."""

import asyncio
import tempfile
import threading
import time
from pathlib import Path

import sparrowrl
from clocks import ClockEngine, make_clock, prompts
from cluster import Hub

SECONDS, SIZE, GROUP = 0.5, 64, 8


async def awaiting(group: sparrowrl.Group, rollout: sparrowrl.Rollout) -> float:
    await asyncio.sleep(SECONDS)
    return 1.0


def sleeping(group: sparrowrl.Group, rollout: sparrowrl.Rollout) -> float:
    time.sleep(SECONDS)
    return 1.0


CASES = {
    "Async, 128 at once (the default)": awaiting,
    "Async, 512 at once": sparrowrl.Reward(awaiting, concurrency=512),
    "Plain, 128 at once": sparrowrl.Reward(sleeping, concurrency=128),
}


def main() -> None:
    stop = threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        Hub(Path(folder, "hub")) as hub,
        sparrowrl.Trainer(hub.trainer_url, make_clock(), files={}, timeout=600) as run,
    ):
        options = {"engine": ClockEngine, "stop": stop}
        actor = threading.Thread(target=sparrowrl.run_actor, args=[hub.actor_url], kwargs=options)
        actor.start()

        def seconds(reward: object) -> float:
            began = time.perf_counter()
            list(run.batches(prompts(SIZE), size=SIZE, group=GROUP, reward=reward))
            return time.perf_counter() - began

        try:
            bare = min(seconds(None), seconds(None))
            print("| Rewards | Seconds added | Against one at a time |\n|---|---|---|")
            for name, reward in CASES.items():
                added = seconds(reward) - bare
                print(f"| {name} | {added:.1f} | 1/{SECONDS * SIZE * GROUP / added:.0f} |")
        finally:
            stop.set()
            actor.join()


if __name__ == "__main__":
    main()
