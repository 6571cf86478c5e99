"""Trains on a `verifiers` environment through the gateway. Start a hub and an actor first.

python examples/verifiers_train.py @run/trainer.url HuggingFaceTB/SmolLM2-135M-Instruct 5
"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys

import torch
import verifiers.v1 as vf
from transformers import AutoModelForCausalLM

import sparrowrl

TASKS_PER_STEP = 4
GROUP = 4


def backward(model: torch.nn.Module, trace: vf.Trace, advantage: float) -> list[float]:
    """The policy gradient. Returns how far each of the actors' logprobs is from the model's."""
    gaps = []
    for branch in trace.branches:
        tokens, made = torch.tensor(branch.token_ids), torch.tensor(branch.sampled_mask[1:])
        ours = sparrowrl.token_logprobs(model(tokens[None, :-1]).logits[0, made], tokens[1:][made])
        theirs = torch.tensor(branch.logprobs[1:])[made]
        ratios = (ours.detach() - theirs).exp().clamp(max=2)
        torch.autograd.backward(-advantage * (ratios * ours).sum())
        gaps += (ours.detach() - theirs).abs().tolist()
    return gaps


def step(model: torch.nn.Module, masters: list[torch.Tensor], optimizer: torch.optim.AdamW) -> None:
    """Steps fp32 copies, and rounds the model to the bf16 weights that the actors will run."""
    for master, weight in zip(masters, model.parameters(), strict=True):
        master.grad, weight.grad = weight.grad, None
    optimizer.step()
    for master, weight in zip(masters, model.parameters(), strict=True):
        weight.detach().copy_(master.bfloat16())


async def train(hub: str, name: str, steps: int, environment: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    masters = [each.detach().clone() for each in model.parameters()]
    optimizer = torch.optim.AdamW(masters, lr=1e-5)
    tasks = iter(vf.load_taskset(vf.taskset_config_type(environment)(id=environment)))
    with sparrowrl.Trainer(hub, model) as run, run.gateway() as gateway:
        os.environ["SPARROW_GATEWAY_KEY"] = gateway.api_key
        # Both the client and the runtime default to a cloud service, so give both.
        config = vf.AgentConfig(
            model=name,
            client=vf.TrainClientConfig(base_url=gateway.url, api_key_var="SPARROW_GATEWAY_KEY"),
            runtime=vf.SubprocessConfig(),
            harness=vf.HarnessConfig(id="verifiers_sums"),
            sampling=vf.SamplingConfig(temperature=1.0, max_tokens=16),
        )
        async with vf.make_agent(config) as agent:
            for _ in range(steps):
                groups = await asyncio.gather(
                    *(
                        asyncio.gather(*(agent.run(task) for _ in range(GROUP)))
                        for task in itertools.islice(tasks, TASKS_PER_STEP)
                    )
                )
                gaps = []
                for traces in groups:
                    baseline = statistics.mean(each.reward for each in traces)
                    for trace in traces:
                        if not trace.ok:
                            raise sparrowrl.SparrowError(f"a rollout failed: {trace.last_error}")
                        gaps += backward(model, trace, trace.reward - baseline)
                step(model, masters, optimizer)
                reward = statistics.mean(each.reward for traces in groups for each in traces)
                gap = statistics.mean(gaps)
                print(f"version {run.publish()}: reward {reward:.2f}, gap {gap:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a model on a verifiers environment.")
    parser.add_argument("hub", help="the line in the hub's trainer.url, or @ and that file's path")
    parser.add_argument("name", metavar="model", help="a Hugging Face name or a model folder")
    parser.add_argument("steps", type=int)
    parser.add_argument("--environment", default="verifiers_sums", help="a taskset's module")
    try:
        asyncio.run(train(**vars(parser.parse_args())))
    except (sparrowrl.SparrowError, OSError) as error:
        sys.exit(f"verifiers_train.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
