"""How long vLLM stands still for a new version: Sparrow's patch, vLLM's patch, and a full reload.

All three are applied to one engine, and must leave its parameters the same.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from vllm_lab import Rig

SPARROW, PATCH, RELOAD = "Sparrow's patch", "vLLM's sparse patch", "vLLM's full reload"


def change(tensors: dict[str, torch.Tensor], share: float) -> dict[str, torch.Tensor]:
    """Moves some elements of each tensor to a neighbouring value, and returns their indices."""
    changed = {}
    for name, tensor in tensors.items():
        count = max(1, round(share * tensor.numel()))
        changed[name] = torch.randint(tensor.numel(), (count,), dtype=torch.int32).unique()
        tensor.view(torch.int16).view(-1)[changed[name]] ^= 1
    return changed


class Bench:
    def __init__(self, rig: Rig, folder: Path) -> None:
        self.rig, self.folder = rig, folder
        self.pauses: dict[str, list[tuple[float, float]]] = {SPARROW: [], PATCH: [], RELOAD: []}
        self.stagings: list[float] = []

    def ask(self, method: str, *arguments: object) -> object:
        engine = self.rig.engine
        return engine._updater.call(engine._client.collective_rpc(method, args=arguments))[0]

    def time(self, name: str, pause: Callable[[], None]) -> str:
        cpu, start = self.ask("cpu_seconds"), time.perf_counter()
        pause()
        self.pauses[name].append((time.perf_counter() - start, self.ask("cpu_seconds") - cpu))
        return self.ask("hash_parameters")

    def in_pause(self, method: str) -> None:
        engine = self.rig.engine
        engine._updater.call(engine._client.pause_generation(mode="keep", clear_cache=True))
        self.ask(method)
        engine._updater.call(engine._client.resume_generation())

    def step(self, tensors: dict[str, torch.Tensor], share: float) -> None:
        save_file(change(tensors, share), self.folder / "indices.safetensors")
        save_file(tensors, self.folder / "whole.safetensors")
        self.ask("stage_peers", str(self.folder))
        self.rig.publisher.publish(tensors)
        with self.rig.follower.update() as update:
            start = time.perf_counter()
            self.rig.engine.stage(update)
            self.stagings.append(time.perf_counter() - start)
            hashes = {self.time(SPARROW, lambda: self.rig.engine.activate(update))}
        if "was patched" not in self.rig.log[-1]:
            raise SystemExit(f"the engine was not patched: {self.rig.log}")
        hashes.add(self.time(PATCH, lambda: self.in_pause("patch_by_vllm")))
        hashes.add(self.time(RELOAD, lambda: self.in_pause("reload_by_vllm")))
        if len(hashes) != 1:
            raise SystemExit("the three ways left different parameters")

    def report(self) -> None:
        print("| Way | Pause, median (range) | Of a reload | Worker's CPU time | Of a reload |")
        print("|---|---|---|---|---|")
        full_wall, full_cpu = map(statistics.median, zip(*self.pauses[RELOAD], strict=True))
        for name, trials in self.pauses.items():
            walls, cpus = zip(*trials, strict=True)
            wall, cpu = statistics.median(walls), statistics.median(cpus)
            print(
                f"| {name} | {1e3 * wall:.0f} ms ({1e3 * min(walls):.0f} to "
                f"{1e3 * max(walls):.0f}) | {wall / full_wall:.2f} | {1e3 * cpu:.0f} ms "
                f"| {cpu / full_cpu:.2f} |"
            )
        print(f"\nStaging, outside the pause: {1e3 * statistics.median(self.stagings):.0f} ms.")
        print(f"Load average: {os.getloadavg()[0]:.1f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a bf16 model folder with one model.safetensors")
    parser.add_argument("--share", type=float, default=0.01, help="of the elements, a step")
    parser.add_argument("--steps", type=int, default=7)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tensors = load_file(arguments.model / "model.safetensors")
    files = {path.name: path.read_bytes() for path in arguments.model.glob("*.json")}
    options = {"worker_extension_cls": "peers.Extension", "max_model_len": 256}
    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(Path(folder), tensors, files, **options) as rig,
    ):
        bench = Bench(rig, Path(folder))
        for _ in range(arguments.steps):
            bench.step(tensors, arguments.share)
    bench.report()


if __name__ == "__main__":
    main()
