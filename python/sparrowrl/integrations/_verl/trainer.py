"""verl's trainer with no inference engine of its own. It runs in verl's driver."""

from typing import Any

import ray
from omegaconf import open_dict
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils.debug import marked_timer
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from sparrowrl.integrations._verl import MODE, moved
from sparrowrl.integrations._verl.client import GatewayClient
from sparrowrl.integrations._verl.settings import read_settings
from sparrowrl.integrations._verl.worker import PublishingWorker

_NO_ENGINES = "_enable_hybrid_replicas"
_PRIVATE_METHODS = ("_setup", "_init_resource_pool_mgr", "_add_async_warmup_batches")


class SparrowTrainer(PPOTrainer):  # type: ignore[misc]
    _enable_hybrid_replicas = False

    def __init__(self, config: Any) -> None:  # noqa: ANN401
        _require_private_members()
        self._settings = read_settings(config)
        # verl looks up an engine's class even when it starts none, and would import vLLM for it.
        RolloutReplicaRegistry.register(MODE, lambda: RolloutReplica)
        with open_dict(config):
            config.actor_rollout_ref.rollout.name = MODE
            # It asserts this for any engines that are not its workers', and reserves nothing.
            config.actor_rollout_ref.rollout.nnodes = 1
            config.actor_rollout_ref.rollout.checkpoint_engine.backend = "naive"
            if not self._settings.batches_ahead:
                # The base class reads this to choose its replay buffer, and what a checkpoint has.
                config.trainer.v1.trainer_mode = "sync"
        super().__init__(config)

    def fit(self, agent_loop_manager: object) -> None:
        super().fit(agent_loop_manager)
        self.actor_rollout_wg.await_hub()

    def get_llm_client(self) -> GatewayClient:
        return GatewayClient(self.config, *self._gateway)

    def on_init_end(self) -> None:
        """verl has loaded its checkpoint by now, so a resume publishes those weights."""
        is_one_node = sum(node["Alive"] for node in ray.nodes()) == 1
        self._gateway, *_ = self.actor_rollout_wg.open_run(
            self._settings.hub, self._settings.trainer_options, self.global_steps, is_one_node
        )

    def on_train_begin(self) -> None:
        self._add_async_warmup_batches(self._settings.batches_ahead)

    def on_step_end(self) -> None:
        with marked_timer("update_weights", self.timing_raw, color="red"):
            self.actor_rollout_wg.publish(self.global_steps)

    def on_sample_end(self) -> None:
        """The actors go on generating while verl trains."""

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        if Role.Actor not in self.role_worker_mapping:
            raise moved("a worker that trains and does not generate")
        self.role_worker_mapping[Role.Actor] = ray.remote(PublishingWorker)


def _require_private_members() -> None:
    for name in _PRIVATE_METHODS:
        if not hasattr(PPOTrainer, name):
            raise moved(f"PPOTrainer.{name}")
    # If nothing read this switch, verl would start an engine on every GPU.
    code = PPOTrainer._setup.__code__  # noqa: SLF001
    if _NO_ENGINES not in (*code.co_consts, *code.co_names):
        raise moved(f"PPOTrainer.{_NO_ENGINES}")
