"""Times how long a training loop is blocked by publish(), and by a diff made on the device.

The baseline keeps the last bf16 weights on the device, compares, and copies int32 indices and new
values to the CPU. It codes, hashes and sends nothing. Both get the same synthetic steps.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import sparrowrl
from cluster import Hub

# A matrix of an 8B model's MLP.
SHAPE = (12288, 4096)
# With weights of this scale, a step of this size changes about 1% of their bf16 values.
SCALE, STEP = 0.02, 2.4e-7


class CompareAndNonzero:
    def __init__(self, masters: dict[str, torch.Tensor]) -> None:
        self.masters, self.changed = masters, 0
        self.last = {name: master.bfloat16() for name, master in masters.items()}

    def __call__(self) -> None:
        patches = []
        for name, master in self.masters.items():
            new, old = master.bfloat16().view(-1), self.last[name].view(-1)
            indices = (new.view(torch.int16) != old.view(torch.int16)).nonzero().view(-1)
            patches.append((indices.int().cpu(), new[indices].cpu()))
            self.last[name] = new
        self.changed = sum(len(indices) for indices, _ in patches)


def measure(call: Callable[[], object], on_gpu: bool) -> tuple[float, int]:
    """Seconds, and the most GPU memory that was in use beyond what was before."""
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    start = time.perf_counter()
    call()
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return seconds, torch.cuda.max_memory_allocated() - before if on_gpu else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=float, default=5e8, help="8 bytes of GPU memory each")
    parser.add_argument("--steps", type=int, default=5, help="timed, after one that warms up")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    on_gpu = options.device == "cuda"

    torch.manual_seed(0)
    count = max(1, round(options.parameters / (SHAPE[0] * SHAPE[1])))
    masters = {f"w{n}": torch.randn(SHAPE, device=options.device) * SCALE for n in range(count)}
    elements = sum(master.numel() for master in masters.values())
    baseline, theirs, ours = CompareAndNonzero(masters), [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        Hub(Path(folder, "hub")) as hub,
        sparrowrl.Publisher(hub.trainer_url) as publisher,
    ):
        publisher.publish(masters, dtype=torch.bfloat16)
        publisher.wait()
        for _ in range(options.steps + 1):
            for master in masters.values():
                master.add_(torch.randn_like(master), alpha=STEP)
            theirs.append(measure(baseline, on_gpu))
            ours.append(measure(lambda: publisher.publish(masters, dtype=torch.bfloat16), on_gpu))
            version = publisher.wait()
            if version.changed != baseline.changed:
                raise SystemExit(f"{version.changed} changes published, {baseline.changed} found")

    device = torch.cuda.get_device_name() if on_gpu else "no GPU"
    cores = len(os.sched_getaffinity(0))
    print(f"{device}, {cores} cores shared with the hub, PyTorch {torch.__version__}")
    print(f"{elements:,} fp32 masters, {baseline.changed / elements:.2%} changed in bf16\n")
    print("| | Blocked, median | Against the baseline | Extra GPU memory | Bytes a step |")
    print("|---|---|---|---|---|")
    reference = statistics.median(seconds for seconds, _ in theirs[1:])
    for name, runs, kept, size in [
        ("Compare and nonzero", theirs[1:], 2 * elements * on_gpu, 6 * baseline.changed),
        ("publish()", ours[1:], 0, version.delta_bytes),
    ]:
        blocked = statistics.median(seconds for seconds, _ in runs)
        memory = (kept + max(peak for _, peak in runs)) / 1e6
        print(
            f"| {name} | {blocked * 1e3:.0f} ms | {blocked / reference:.2f}x "
            f"| {memory:.0f} MB | {size:,} |"
        )


if __name__ == "__main__":
    main()
