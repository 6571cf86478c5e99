"""What a job's result must be. An actor checks before it sends one, and the trainer again."""

import itertools
import json
from collections.abc import Mapping, Sequence

from sparrowrl._rollouts import Job, Rollout

# A chance of 4e-18. No sampler draws such a token, even once in a run of months.
_LEAST_LOGPROB = -40.0


def vocabulary_of(files: Mapping[str, bytes]) -> int | None:
    """The number of tokens that a transformers config gives the model, if the files have one."""
    try:
        config = json.loads(files["config.json"])
        size = config.get("vocab_size") or config["text_config"]["vocab_size"]
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return None
    return size if isinstance(size, int) else None


def check_result(rollouts: Sequence[Rollout], job: Job, vocabulary: int | None) -> None:
    """Raises ValueError with what was found, such as "3 rollouts, not 4"."""
    if len(rollouts) != job.samples:
        raise ValueError(f"{len(rollouts)} rollouts, not {job.samples}")
    for rollout in rollouts:
        mask = rollout.loss_mask or (1,) * len(rollout.completion_tokens)
        turns = (len(list(run)) for made, run in itertools.groupby(mask) if made)
        if (longest := max(turns, default=0)) > job.max_new_tokens:
            raise ValueError(f"a completion of {longest} tokens, above {job.max_new_tokens}")
        highest = max(max(rollout.prompt_tokens), max(rollout.completion_tokens))
        if vocabulary is not None and highest >= vocabulary:
            raise ValueError(f"token {highest}, but the model has only {vocabulary}")
        if (least := min(itertools.compress(rollout.logprobs, mask), default=0)) < _LEAST_LOGPROB:
            raise ValueError(f"a logprob of {least:.4g}, too low for a token that was sampled")
