"""The main job on one device, with no process group."""

from main_job import MainJob

from command import SPARROW


def test_an_actor_follows_the_trainer(hub, tmp_path, device, size):
    shape, tokens = {"full": ("Qwen3-1.7B", 32), "tiny": ("tiny", 4)}[size]
    with MainJob(hub, tmp_path, shape, device) as job:
        job.train([SPARROW], "--steps=3", f"--max-new-tokens={tokens}")
        job.check(steps=3)
