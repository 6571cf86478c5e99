"""Divides a host's GPUs, or else its cores, among replicas."""

import os

import torch

from sparrowrl._errors import InvalidError


def share_devices(replicas: int) -> list[dict[str, str]]:
    """Returns each replica's environment variables. GPUs that are left over stay idle."""
    # This count does not start CUDA, which would take memory on the first GPU.
    if not (count := torch.cuda.device_count()):
        cores = max(len(os.sched_getaffinity(0)) // replicas, 1)
        return [{"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores))}] * replicas
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    gpus = [each.strip() for each in visible.split(",")][:count]
    if not (each := count // replicas):
        raise InvalidError(f"{replicas} replicas need a GPU each, and this host shows {count}")
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * each : (index + 1) * each])}
        for index in range(replicas)
    ]
