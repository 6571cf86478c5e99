"""TRL's AsyncGRPOTrainer with remote actors. It needs the `trl` extra."""

import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sparrowrl._errors import InvalidError
from sparrowrl.integrations._trl_candidates import supply_candidates
from sparrowrl.integrations._trl_names import AsyncGRPOTrainer
from sparrowrl.integrations._trl_waiting import waiting_together
from sparrowrl.integrations._trl_worker import RemoteActors

__all__ = ["RemoteGRPOTrainer"]

# Jobs lack these options, and rollouts have only the sampled tokens' logprobs.
_REQUIRED_SETTINGS = {
    "score_centering": (False,),
    "min_p": (None, 0.0),
    "repetition_penalty": (1.0,),
}


class RemoteGRPOTrainer(AsyncGRPOTrainer):  # type: ignore[misc]
    """Takes all that AsyncGRPOTrainer does, and samples on the hub's actors instead of a server.

    `batch_size` is the prompts in a batch: about as many as one step trains on. `hub_options` go to
    sparrowrl.Trainer. Only the main process connects, when training begins.
    """

    def __init__(
        self,
        *arguments: Any,  # noqa: ANN401
        hub: str | None,
        batch_size: int,
        hub_options: Mapping[str, Any] | None = None,
        **keywords: Any,  # noqa: ANN401
    ) -> None:
        signature = inspect.signature(AsyncGRPOTrainer)
        given = signature.bind(*arguments, **keywords).arguments
        _require_supported(given)
        reward_funcs = given.get("reward_funcs") or []
        remote = RemoteActors(self, hub, batch_size, reward_funcs, hub_options or {})
        self._remote = remote
        if "rollout_worker" in signature.parameters:
            super().__init__(**given, rollout_worker=remote, weight_transfer=remote)
        else:
            with _standing_in(remote, "AsyncRolloutWorker", "WeightTransferClient"):
                super().__init__(**given)
        if self.args.top_k:
            supply_candidates(self.model, self.args.temperature, self.args.top_p, self.args.top_k)
        if self.args.token_budget is None:  # else TRL asks a vLLM server
            self.args.token_budget = self.model.config.get_text_config().max_position_embeddings

    def get_train_dataloader(self) -> Any:  # noqa: ANN401
        """Keeps the other processes out of the loader's broadcast until the main one has data."""
        loader = super().get_train_dataloader()
        # accelerate has no public hook between fetching a batch and broadcasting it.
        fetch = loader._fetch_batches  # noqa: SLF001

        def fetch_once_ready(batches: Iterator[object]) -> object:
            with waiting_together(self.accelerator.device):
                # TRL splits one batch among the processes.
                ready = list(itertools.islice(batches, int(self.accelerator.is_main_process)))
            return fetch(iter(ready))

        loader._fetch_batches = fetch_once_ready  # noqa: SLF001
        return loader

    def _sync_weight(self) -> None:
        """Waits for the previous version first, or the others would time out in a collective."""
        with waiting_together(self.accelerator.device):
            self._remote.wait_for_hub()
        super()._sync_weight()

    def _init_lora_sync(self, model: object) -> bool:
        """TRL would ask a vLLM server whether it takes adapters. Actors take merged weights."""
        return False


def _require_supported(given: Mapping[str, Any]) -> None:
    if given.get("tools") or given.get("environment_factory"):
        raise InvalidError("remote actors do not run TRL's tools: use sparrow actor --rollout")
    if given.get("args") is None:
        raise InvalidError("remote actors need args=AsyncGRPOConfig(score_centering=False)")
    for name, allowed in _REQUIRED_SETTINGS.items():
        if getattr(given["args"], name, allowed[0]) not in allowed:
            raise InvalidError(f"remote actors need AsyncGRPOConfig({name}={allowed[0]})")


@contextmanager
def _standing_in(remote: RemoteActors, *classes: str) -> Iterator[None]:
    """From 1.20, TRL builds these classes itself, and one needs vLLM. So substitute `remote`."""
    names = vars(sys.modules[AsyncGRPOTrainer.__module__])
    originals = {name: names[name] for name in classes}
    names.update(dict.fromkeys(classes, lambda *_, **__: remote))
    try:
        yield
    finally:
        names.update(originals)
