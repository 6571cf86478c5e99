"""Sparrow as a vLLM plugin. Every vLLM process imports this file, so it imports little.

The process that holds the follower runs an Updater, and each worker runs a Receiver.
"""

PLUGIN = "sparrow"
# Two names for one receiver, so that it can detect a server that lacks the updating plugin.
SERVER_BACKEND = "sparrow"
ACTOR_BACKEND = "sparrow-actor"


def register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    from sparrowrl.engines._vllm.orphans import end_with_parent

    end_with_parent()
    for backend in (SERVER_BACKEND, ACTOR_BACKEND):
        WeightTransferEngineFactory.register_engine(backend, f"{__name__}.receiver", "Receiver")
