"""Times a training loop's stall, with the weights read at once and read behind the next passes."""

import statistics
import time
from typing import NamedTuple

import torch

AT_ONCE, BEHIND = "`publish()`", "`publish(behind=optimizer)`"


class Step(NamedTuple):
    """Seconds in publish(), in the passes after it, and in the optimizer's wait after those."""

    call: float
    passes: float
    wait: float

    @property
    def stall(self):
        return self.call + self.wait


def now():
    # Only this stream, since the read has another.
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def measure(publisher, model, optimizer, passes, *, rounds):
    """The two ways take turns, for one round that warms up and `rounds` that count."""
    steps, released = {AT_ONCE: [], BEHIND: []}, []
    passes()
    optimizer.step()
    for _ in range(1 + rounds):
        for way, behind in ((AT_ONCE, False), (BEHIND, optimizer)):
            publisher.wait()
            began = now()
            publisher.publish(model, behind=behind)
            returned = now()
            passes()
            ready = now()
            # Hooks run in their order, so this one follows the publisher's.
            with optimizer.register_step_pre_hook(lambda *_: released.append(now())):
                optimizer.step()
            steps[way].append(Step(returned - began, ready - returned, released.pop() - ready))
            assert publisher.wait().changed > 0
    return {way: each[1:] for way, each in steps.items()}


def summarise(steps):
    """A table's header and rows. The figures are medians."""

    def median(way, field):
        return statistics.median(getattr(each, field) for each in steps[way])

    header = ["Call", "Stall, ms", "Its range", "Ratio", "Of it in `step()`", "The passes, ms"]
    rows = []
    for way, each in steps.items():
        least, *_, most = sorted(step.stall for step in each * 2)
        rows.append(
            [
                way,
                f"{1e3 * median(way, 'stall'):,.0f}",
                f"{1e3 * least:,.0f} to {1e3 * most:,.0f}",
                f"{median(way, 'stall') / median(AT_ONCE, 'stall'):.2f}",
                f"{1e3 * median(way, 'wait'):,.0f}",
                f"{1e3 * median(way, 'passes'):,.0f}",
            ]
        )
    return header, rows
