"""Trains a clock, and waits for a file at the steps where the test acts on the hub.

python takeover_trainer.py HUB FOLDER, or the same under torchrun
"""

import json
import os
import sys
from pathlib import Path

from torch import distributed

import sparrowrl
from clocks import make_clock, prompts
from cluster import wait_for

HUB, FOLDER = sys.argv[1], Path(sys.argv[2])
STEPS = 9


def main(group):
    clock, seen = make_clock(), []
    with sparrowrl.Trainer(HUB, clock, files={}, timeout=60, process_group=group) as run:
        for step, batch in enumerate(run.batches(prompts(2 * STEPS), size=2, group=1, max_lag=0)):
            seen += [
                [each.prompt, each.version, *each.rollouts[0].completion_tokens] for each in batch
            ]
            clock.publish(run)
            if step in (1, 3, 6):
                run.wait()
                (FOLDER / f"at-{step}-{os.environ.get('RANK', 0)}").touch()
                wait_for((FOLDER / f"after-{step}").exists, "the test")
    (FOLDER / f"seen-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))


if "RANK" in os.environ:
    distributed.init_process_group("gloo")
    main(distributed.group.WORLD)
    distributed.barrier()
    distributed.destroy_process_group()
else:
    main(None)
