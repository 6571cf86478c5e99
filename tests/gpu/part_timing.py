"""Times publish() beside a diff made on the device, and an engine's pause beside a full reload.

The baseline keeps the last bf16 weights on the device, compares, and copies int32 indices and new
values to the CPU. It codes, hashes and sends nothing. Both get the same synthetic steps. It also
times the stall that is left when the weights are read behind real forward and backward passes.
"""

import dataclasses
import statistics
import time
from typing import NamedTuple

import shapes
import torch
from parts import PATIENCE
from report import note, table

import sparrowrl
import stalls
import tiny
from cluster import wait_for
from sparrowrl.engines.transformers import TransformersEngine

# With weights of scale 0.02, a step of this size changes about 1% of their bf16 values.
STEP = 2.4e-7
# After one that warms up.
TIMED_STEPS = 3
# The tokens in a pass, and the passes in a step. At full size these should outlast a read.
PASSES = {"full": (1024, 5), "tiny": (16, 1)}


class Trial(NamedTuple):
    seconds: float
    # The most that was in use beyond what was before.
    gpu_bytes: int


class CompareAndNonzero:
    def __init__(self, model):
        self.masters, self.changed = list(model.parameters()), 0
        self.last = [master.bfloat16().view(-1) for master in self.masters]

    def __call__(self):
        patches = []
        for index, master in enumerate(self.masters):
            new, old = master.bfloat16().view(-1), self.last[index]
            indices = (new.view(torch.int16) != old.view(torch.int16)).nonzero().view(-1)
            patches.append((indices.int().cpu(), new[indices].cpu()))
            self.last[index] = new
        self.changed = sum(len(indices) for indices, _ in patches)


def measure(call, *arguments):
    if on_gpu := torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    call(*arguments)
    if on_gpu:
        torch.cuda.synchronize()
    return Trial(time.perf_counter() - start, torch.cuda.max_memory_allocated() - before)


def note_trials(title, trials, *, against):
    timed = {name: sorted(each[1:]) for name, each in trials.items()}
    medians = {name: statistics.median(t.seconds for t in each) for name, each in timed.items()}
    rows = [
        (
            name,
            f"{1e3 * medians[name]:.1f}",
            f"{1e3 * each[0].seconds:.1f} to {1e3 * each[-1].seconds:.1f}",
            f"{medians[name] / medians[against]:.3f}",
            f"{max(trial.gpu_bytes for trial in each) / 1e6:.0f}",
        )
        for name, each in timed.items()
    ]
    note(table([f"{title}, measured", "Median ms", "Range", "Ratio", "Extra GPU MB"], rows))


def take_a_step(model):
    for master in model.parameters():
        master.add_(torch.randn_like(master), alpha=STEP)


def time_publishing(model, publisher):
    baseline, theirs, ours = CompareAndNonzero(model), [], []
    for _ in range(1 + TIMED_STEPS):
        take_a_step(model)
        theirs.append(measure(baseline))
        ours.append(measure(publisher.publish, model))
        version = publisher.wait()
        assert version.changed == baseline.changed > 0
    trials = {"Compare and nonzero": theirs, "publish()": ours}
    note_trials("The training loop is blocked", trials, against="Compare and nonzero")
    note(
        f"A synthetic step changed {version.changed / version.elements:.2%}. Its delta has "
        f"{version.delta_bytes:,} bytes, and the baseline's patch {6 * baseline.changed:,}. "
        f"The baseline also keeps {version.dense_bytes / 1e6:,.0f} MB on the device."
    )


class SyntheticSteps(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.model = model

    def step(self):
        take_a_step(self.model)


def time_the_stall(model, publisher, size):
    length, count = PASSES[size]
    tokens = torch.arange(length, device=model.device)[None]

    def passes():
        # Only the input gets a gradient, since the weights' would not fit beside 8B masters.
        for _ in range(count):
            inputs = model.get_input_embeddings()(tokens).requires_grad_()
            model(inputs_embeds=inputs, labels=tokens, use_cache=False).loss.backward()

    steps = stalls.measure(publisher, model, SyntheticSteps(model), passes, rounds=TIMED_STEPS)
    note(f"The loop's stall, with passes of {count} x {length} tokens a step, measured:")
    note(table(*stalls.summarise(steps)))


def newest_update(publisher, follower):
    """Waits until the hub and the follower are both at rest."""
    newest = publisher.wait().number
    wait_for(lambda: follower.staged == newest, f"version {newest}", PATIENCE)
    return follower.update()


def time_pauses(model, publisher, follower, engine):
    stagings, patches, reloads = [], [], []
    for _ in range(1 + TIMED_STEPS):
        take_a_step(model)
        publisher.publish(model)
        with newest_update(publisher, follower) as update:
            assert not update.tensors, "only patches were expected"
            stagings.append(measure(engine.stage, update))
            patches.append(measure(engine.activate, update))
            # Before the reload, which would mend a wrong patch.
            for name, master in model.named_parameters():
                held = engine._slot(name).view()
                assert torch.equal(held, master.bfloat16().to(held.dtype)), f"{name} differs"
            whole = {name: patch.whole for name, patch in update.patches.items()}
            reload = dataclasses.replace(update, tensors=whole, patches={})
            reloads.append(measure(engine.activate, reload))
    trials = {
        "Full reload from RAM": reloads,
        "Writing the patch": patches,
        "Staging it, outside the pause": stagings,
    }
    note_trials("The engine's pause", trials, against="Full reload from RAM")


def test_publishing_and_pausing(hub, tmp_path, device, size):
    shape = {"full": "Qwen3-8B", "tiny": "tiny"}[size]
    model = shapes.make_model(shape, device, torch.float32)
    note(f"A random model of the shape {shape}, with {model.num_parameters():,} fp32 masters.")
    with sparrowrl.Publisher(hub.trainer_url) as publisher:
        began = time.monotonic()
        publisher.publish(model)
        publisher.wait()
        note(f"The hub held the first version after {time.monotonic() - began:.1f} s, measured.")
        # With no follower yet, whose decoding would take cores from the publisher.
        time_publishing(model, publisher)
        time_the_stall(model, publisher, size)

        torch.cuda.empty_cache()
        began = time.monotonic()
        with sparrowrl.Follower(hub.actor_url) as follower:
            engine = TransformersEngine(tiny.write_side_files(tmp_path, model), device=device)
            with newest_update(publisher, follower) as update:
                engine.stage(update)
                engine.activate(update)
            note(f"A new engine had its weights after {time.monotonic() - began:.1f} s, measured.")
            time_pauses(model, publisher, follower, engine)
