"""Publishes a plain PyTorch model from four ranks, in every way and with every failure.

torchrun --nproc-per-node 4 torchrun_publishers.py HUB OUT
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sparrowrl
from paused_reads import paused

RANKS = 4
HUB, OUT = sys.argv[1], Path(sys.argv[2])


def make_model():
    """301 rows divide unevenly, and three leave the last rank none."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 301), nn.Linear(301, 3))
    model.register_buffer("counts", torch.arange(5))
    return model


def shard(model, shape=(RANKS,), names=None):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model):
    model(torch.ones(200)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-5).step()
    model.zero_grad()


def gathered(model):
    """Each item is a collective."""
    for name, tensor in model.state_dict().items():
        yield name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def note(case, value):
    (OUT / f"{case}.{distributed.get_rank()}.json").write_text(json.dumps(value))


def note_version(case, publisher, bare):
    version = publisher.wait()
    tensors = {n: t.bfloat16() if t.is_floating_point() else t for n, t in gathered(bare)}
    if distributed.get_rank() == 0:
        save_file(tensors, OUT / f"{case}.safetensors")
    note(case, [version.number, version.digest, version.changed / version.elements])


def note_failure(case, action):
    try:
        action()
    except Exception as error:
        note(case, f"{type(error).__name__}: {error}")
    else:
        note(case, "no failure")


def trainers_find_their_ranks():
    ways = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp": shard,
        "hsdp": lambda model: shard(model, (2, 2), ("replicate", "shard")),
        "compiled": lambda model: torch.compile(shard(model), backend="eager"),
    }
    for case, spread in ways.items():
        bare = make_model()
        model = spread(bare)
        with sparrowrl.Trainer(HUB, model, files={}) as run:
            note_version(f"{case}-start", run, bare)
            train(bare if case == "compiled" else model)
            run.publish()
            note_version(f"{case}-step", run, bare)


def reads_go_on_behind_the_passes():
    model = shard(make_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, foreach=True)
    with sparrowrl.Trainer(HUB, model, files={}, timeout=60) as run:
        train(model)
        expected = dict(gathered(model))
        with paused(lambda: run.publish(behind=optimizer)):
            model(torch.ones(200)).sum().backward()
            # A collective of the trainer's own group.
            run.logprob_gaps([])
        optimizer.step()
        note_version("behind", run, loaded(expected))

        with paused(lambda: run.publish(behind=optimizer)):
            if distributed.get_rank() == 1:
                model[1].weight.detach().to_local().add_(1)
        optimizer.step()
        note_failure("changed", lambda: run.publish(behind=optimizer))
        run.publish(behind=optimizer)
        note_version("after-changed", run, model)

        with paused(lambda: run.publish(behind=optimizer)):
            if distributed.get_rank() == 1:
                model[1].weight.detach().to_local().add_(1)
        note_failure("awaited", lambda: next(run.batches(["p"], size=1, group=1)))
        with suppress(sparrowrl.SparrowError):
            run.wait()


def shards_are_quantized_where_they_lie():
    whole = {"layers.0.up_proj.weight": make_model()[0].weight.detach()}
    whole["layers.1.up_proj.weight"] = make_model()[1].weight.detach()
    model = shard(make_model())
    shards = dict(zip(whole, (model[0].weight, model[1].weight), strict=True))
    options = {"quantize": "int8", "allow_removal": True, "files": {}}
    with sparrowrl.Publisher(HUB, process_group=distributed.group.WORLD) as publisher:
        digests = []
        for weights in (shards, whole):
            publisher.publish(weights, **options)
            digests.append(publisher.wait().digest)
        note("quantized", digests)
        publisher.publish(model, allow_removal=True, files={})


def loaded(state):
    model = make_model()
    model.load_state_dict(state)
    return model


def some_ranks_publish():
    pair, _ = distributed.new_subgroups(2)
    if distributed.get_rank() >= 2:
        with sparrowrl.Publisher(HUB, process_group=pair) as publisher:
            publisher.publish(make_model())
            note("pair", publisher.wait().digest)
    distributed.barrier()


def interrupted(model, interrupt):
    """Rank 2 gets no further than its first tensor."""
    for index, pair in enumerate(model.state_dict().items()):
        if index == 1 and distributed.get_rank() == 2:
            interrupt()
        yield pair


def with_a_wrong_name(model):
    for index, (name, tensor) in enumerate(gathered(model)):
        yield "wrong" if index == 1 and distributed.get_rank() == 1 else name, tensor


def run_out_of_memory():
    raise MemoryError("no room")


def failures_reach_every_rank():
    rank, world, model = distributed.get_rank(), distributed.group.WORLD, shard(make_model())
    url = "nonsense" if rank == 3 else HUB
    note_failure("open", lambda: sparrowrl.Publisher(url, process_group=world))
    publisher = sparrowrl.Publisher(HUB, process_group=world)

    def publish(weights, **options):
        publisher.publish(weights, dtype=torch.bfloat16, **options)

    def disagree():
        publish(model, step=rank)
        publisher.wait()

    failures = {
        "argument": lambda: publish(model, step=-1 if rank == 1 else 0),
        "reading": lambda: publish(interrupted(model, run_out_of_memory)),
        "collective": lambda: publish(with_a_wrong_name(model)),
        "steps": disagree,
    }
    publish(iter(model.state_dict().items()))
    note_version("before-failures", publisher, model)
    for case, fail in failures.items():
        train(model)
        note_failure(case, fail)
        publish(gathered(model) if case == "reading" else iter(model.state_dict().items()))
        note_version(f"after-{case}", publisher, model)

    # torchrun ends the other ranks once one has died, which would hide what they are told.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    train(model)
    distributed.barrier()
    killed = interrupted(model, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with publisher:
        note_failure("killed", lambda: publish(killed))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    trainers_find_their_ranks()
    reads_go_on_behind_the_passes()
    shards_are_quantized_where_they_lie()
    some_ranks_publish()
    failures_reach_every_rank()
