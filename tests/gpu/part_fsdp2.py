"""The main job under torchrun with one rank, which is sharded as a larger world is."""

import sys

from main_job import MainJob

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LAUNCHER = [*TORCHRUN, "--nproc-per-node=1", "-m", "--", "sparrowrl"]
# Several passes a step, so that gradients are accumulated.
FLAGS = ["--max-new-tokens=4", "--micro-batch-tokens=512", "--recompute"]
BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "cpu": "gloo"}


def test_a_sharded_trainer_steps_saves_and_resumes(hub, tmp_path, device):
    with MainJob(hub, tmp_path, "tiny", device) as job:
        job.train(LAUNCHER, *FLAGS, "--steps=2")
        messages = job.train(LAUNCHER, *FLAGS, "--steps=3")
        job.check(steps=3)
    assert "resuming after step 2" in messages
    assert messages.count(f"sharded with FSDP2 over {BACKENDS[device]},") == 2
