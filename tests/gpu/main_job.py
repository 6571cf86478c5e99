"""A hub, `sparrow train` and `sparrow actor`, as the processes that a user would start."""

import contextlib
import json
import subprocess

import checks
import shapes
import torch
from parts import PATIENCE
from report import note, table

import tiny
from cluster import Process, wait_for

# Of several lengths, so that batches are padded.
PROMPTS = [f"Count to {7**power}." for power in range(1, 13)]
FLAGS = [
    *("train", "--model=model", "--prompts=prompts.json", "--reward=reward:even_share"),
    *("--dir=train", "--keep-checkpoints=1", "--batch-size=4", "--group=8", "--precision=bf16"),
    # With no lag, only arithmetic sets the actor's logprobs apart from the trainer's.
    "--max-lag=0",
]
COLUMNS = {
    "step": "d",
    "tokens": "d",
    "gradient_norm": ".3g",
    "share_changed": ".2%",
    "delta_bytes": ",",
    "wait_seconds": ".2f",
    "train_seconds": ".2f",
    "publish_seconds": ".2f",
}


class MainJob(contextlib.AbstractContextManager):
    def __init__(self, hub, folder, shape, device):
        self._hub, self._folder = hub, folder
        self._engine_file = folder / "engine.safetensors"
        # First, so that it does its imports while the model is made.
        self._actor = Process(
            folder / "actor.log",
            *("actor", "--hub", hub.actor_url, "--engine", "saving_engine:SavingEngine"),
            *("--engine-option", f"device={device}"),
            *("--engine-option", f"path={self._engine_file}"),
        )
        model = shapes.make_model(shape, device, torch.bfloat16)
        note(f"A random model of the shape {shape}, with {model.num_parameters():,} parameters.")
        model.save_pretrained(folder / "model")
        del model
        torch.cuda.empty_cache()
        tiny.make_tokenizer().save_pretrained(folder / "model")
        (folder / "prompts.json").write_text(json.dumps(PROMPTS))

    def train(self, launcher, *flags):
        """Runs a trainer to its end. Returns the messages of all trainers so far."""
        line = [*launcher, *FLAGS, "--hub", self._hub.trainer_url, *flags]
        with (messages := self._folder / "trainer.log").open("ab") as file:
            trainer = subprocess.Popen(line, cwd=self._folder, stdout=file, stderr=file)
        self._wait_for(lambda: trainer.poll() is not None, "the trainer")
        assert trainer.returncode == 0, "the trainer failed"
        return messages.read_text()

    def check(self, *, steps, fp8=False):
        """Stops the actor, and compares its engine with the trainer."""
        log = list(map(json.loads, (self._folder / "train/log.jsonl").read_text().splitlines()))
        note(f"Measured:\n\n{table([*COLUMNS, 'logprob_gaps'], map(_row, log))}")
        last = f"activated version {log[-1]['version']} "
        self._wait_for(lambda: last in self._actor.log, "the actor to take the last version")
        self._actor.process.terminate()
        assert self._actor.process.wait(PATIENCE) == 0, "the actor failed as it stopped"
        # A new engine loads whole tensors, which would hide a patch that had failed.
        assert self._actor.log.count("building an engine") == 1, "the actor replaced its engine"

        masters = self._folder / f"train/checkpoint-{steps:06}/masters-0.safetensors"
        (checks.require_same_codes if fp8 else checks.require_same_bits)(masters, self._engine_file)
        note("The engine holds the trainer's weights, bit for bit.")
        checks.require_sound_steps(
            log, steps, checks.MAX_FP8_GAP if fp8 else checks.MAX_LOGPROB_GAP
        )

    def __exit__(self, *exception):
        self._actor.kill()

    def _wait_for(self, condition, what):
        def met():
            assert self._hub.process.poll() is None, "the hub has exited"
            assert self._actor.process.poll() is None, "the actor has exited"
            return condition()

        wait_for(met, what, PATIENCE)


def _row(line):
    gaps = ", ".join(f"{gap:.4f}" for gap in line["logprob_gaps"].values())
    return [*(format(line[key], form) for key, form in COLUMNS.items()), gaps]
