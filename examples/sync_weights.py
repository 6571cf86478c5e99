"""Weight sync with no jobs: a bf16 copy follows an fp32 model through a hub.

python examples/sync_weights.py @run/trainer.url @run/actor.url
"""

import argparse
import sys

import torch

import sparrowrl


def sync(trainer_url: str, actor_url: str) -> None:
    model = torch.nn.Linear(512, 512)
    served: dict[str, torch.Tensor] = {}
    with sparrowrl.Publisher(trainer_url) as publisher, sparrowrl.Follower(actor_url) as follower:
        for _ in range(3):
            number = publisher.publish(model)
            while follower.active != number:
                with follower.update() as update:
                    for name, tensor in update.tensors.items():
                        served[name] = tensor.clone()
                    for name, patch in update.patches.items():
                        served[name].view(-1)[patch.indices] = patch.values
            exact = torch.equal(served["weight"], model.weight.bfloat16())
            print(f"version {number}: {update.version.delta_bytes} bytes, exact: {exact}")
            with torch.no_grad():
                model.weight += 1e-6 * torch.randn_like(model.weight)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Publishes three versions and follows them.")
    parser.add_argument("trainer_url")
    parser.add_argument("actor_url")
    try:
        sync(**vars(parser.parse_args()))
    except sparrowrl.SparrowError as error:
        sys.exit(f"sync_weights.py: {error}")
