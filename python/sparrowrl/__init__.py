"""Lossless weight sync and leased rollouts over ordinary internet links.

Importing this needs no PyTorch: only the calls that take or give tensors do.
"""

import os as _os

from sparrowrl._actor.actor import run_actor
from sparrowrl._actor.chat import Chat
from sparrowrl._actor.engine import Engine
from sparrowrl._actor.follower import Follower, Patch, Update
from sparrowrl._actor.sampler import Sampler
from sparrowrl._binding.files import DeltaStats, apply, diff, digest
from sparrowrl._binding.version import Version
from sparrowrl._distribution import token_logprobs
from sparrowrl._errors import (
    CancelledError,
    DeniedError,
    DroppedError,
    EngineLostError,
    FileError,
    FormatError,
    InvalidError,
    MismatchError,
    NoMemoryError,
    RefusedError,
    SparrowError,
    UnreachableError,
    WaitTimeoutError,
)
from sparrowrl._rollouts import Job, Rollout, Span
from sparrowrl._side_files import side_files
from sparrowrl._trainer.evaluation import Evaluation
from sparrowrl._trainer.groups import Batch, Dropped, Group
from sparrowrl._trainer.publisher import Publisher
from sparrowrl._trainer.rewards import Reward
from sparrowrl._trainer.trainer import Trainer

# Sparrow calls transformers, which would otherwise report its use to Hugging Face.
_os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "Batch",
    "CancelledError",
    "Chat",
    "DeltaStats",
    "DeniedError",
    "Dropped",
    "DroppedError",
    "Engine",
    "EngineLostError",
    "Evaluation",
    "FileError",
    "Follower",
    "FormatError",
    "Group",
    "InvalidError",
    "Job",
    "MismatchError",
    "NoMemoryError",
    "Patch",
    "Publisher",
    "RefusedError",
    "Reward",
    "Rollout",
    "Sampler",
    "Span",
    "SparrowError",
    "Trainer",
    "UnreachableError",
    "Update",
    "Version",
    "WaitTimeoutError",
    "apply",
    "diff",
    "digest",
    "run_actor",
    "side_files",
    "token_logprobs",
]
