"""TRL's classes, from wherever the installed release keeps them."""

try:
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutWorker, RolloutSample
except ModuleNotFoundError:
    from trl.experimental.async_grpo import AsyncGRPOTrainer
    from trl.experimental.async_grpo.async_rollout_worker import AsyncRolloutWorker, RolloutSample

__all__ = ["AsyncGRPOTrainer", "AsyncRolloutWorker", "RolloutSample"]
