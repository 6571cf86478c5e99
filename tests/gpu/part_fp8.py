"""The main job with its projections in FP8, quantized on the trainer's device."""

from main_job import MainJob

from command import SPARROW


def test_an_actor_follows_a_quantizing_trainer(hub, tmp_path, device):
    with MainJob(hub, tmp_path, "tiny", device) as job:
        job.train([SPARROW], "--steps=3", "--max-new-tokens=4", "--quantize=fp8", "--lr=1e-4")
        job.check(steps=3, fp8=True)
