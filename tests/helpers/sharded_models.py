"""Shards tiny models over four real ranks, and saves what each rank reads: sharded_models.py OUT"""

import json
import multiprocessing
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import pieces
import sparrowrl
import tiny
from sparrowrl._weights import Reader
from sparrowrl._weights.held import HeldWeights

RANKS = 4


def moe():
    """Three experts leave one rank none, and 257 tokens divide unevenly."""
    return tiny.make_model("qwen3_moe", num_experts=3)


def fsdp(model, mesh, **options):
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def flat(model, **options):
    return fsdp(model, init_device_mesh("cpu", (RANKS,)), **options)


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def after_forward(model):
    flat(model)(torch.arange(8)[None])
    sparrowrl.side_files(model)
    assert not isinstance(model.lm_head.weight, DTensor)
    return model


def each_adapter_apart(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for name, module in reversed(list(model.named_modules())):
        if name.endswith(("lora_A.default", "lora_B.default", "q_proj")):
            fully_shard(module, mesh=mesh)
    return fsdp(model, mesh)


def with_tensor_parallel(style, model):
    mesh = square()
    parallelize_module(model, mesh["inner"], {"lm_head": style})
    return fsdp(model, mesh["outer"])


def by_rows_of_experts(parameter):
    return Shard(1) if parameter.ndim == 3 else None


def partial_sum(_):
    return {"sum": DTensor.from_local(torch.ones(2), square()["inner"], [Partial()])}


def with_inner_model(model):
    """Every transformers class in it is swapped for FSDP2's subclass."""
    mesh = init_device_mesh("cpu", (RANKS,))
    fully_shard([model.model, model.lm_head], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def untied():
    return tiny.make_model("llama", tied=False)


# How to make each model, and how to spread it over the ranks.
READABLE = {
    "ddp": (moe, torch.nn.parallel.DistributedDataParallel),
    "fsdp": (moe, flat),
    "inner-model": (moe, with_inner_model),
    "hsdp": (moe, lambda model: fsdp(model, square())),
    "twin-meshes": (moe, lambda model: fsdp(model, square()["inner"])),
    "not-resharded": (tiny.make_model, after_forward),
    "rows-of-experts": (moe, partial(flat, shard_placement_fn=by_rows_of_experts)),
    "strided": (untied, partial(with_tensor_parallel, ColwiseParallel())),
    "named": (untied, lambda model: flat(model).named_parameters()),
    "lora": (lambda: tiny.add_lora(moe(), r=2, target_parameters=tiny.EXPERTS), flat),
    "dora": (lambda: tiny.add_lora(untied().bfloat16(), use_dora=True), flat),
    "lora-apart": (lambda: tiny.add_lora(untied(), modules_to_save=["norm"]), each_adapter_apart),
}
REFUSED = {
    "columns": (untied, partial(with_tensor_parallel, RowwiseParallel())),
    "partial": (untied, partial_sum),
    "alone": (untied, flat),
    "ia3": (lambda: peft.get_peft_model(untied(), peft.IA3Config()), flat),
}


# These are also held, and read after passes that gather and swap their parameters.
HELD = ("fsdp", "hsdp", "not-resharded", "lora", "dora", "lora-apart")


def read_after_passes(model):
    held, tokens = HeldWeights(model, torch.bfloat16, 0), torch.arange(8)[None]
    model(tokens, labels=tokens).loss.backward()
    # With no backward pass, this leaves the outermost parameters gathered.
    model(tokens)
    return {f"{name} {offset}": values.clone() for name, offset, values in held.pieces()}


def run_rank(rank, out, models):
    store = distributed.FileStore(str(out / "store"), RANKS)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120)
    )
    for case, (_, spread) in (READABLE | REFUSED).items():
        weights, leader = spread(models[case]), None if case == "alone" else 0
        try:
            with Gathers() as gathered:
                table, found = pieces.read(Reader(), weights, torch.bfloat16, leader=leader)
        except sparrowrl.InvalidError as error:
            report, found = {"error": str(error)}, []
        else:
            shapes = [(name, shape) for name, _, shape in table]
            report = {"shapes": shapes, "gathers": gathered.count}
        tensors = {f"{name} {offset}": values for name, offset, values in found}
        if case in HELD:
            pieces.assert_same(read_after_passes(weights), tensors)
        save_file(tensors, out / f"{case}.{rank}.safetensors")
        (out / f"{case}.{rank}.json").write_text(json.dumps(report))
    distributed.barrier()
    distributed.destroy_process_group()


class Gathers(TorchDispatchMode):
    """Counts the gathers that run."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.count += "c10d" in operation.namespace and "gather" in operation.name()
        return operation(*args, **(kwargs or {}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    models = {case: make() for case, (make, _) in (READABLE | REFUSED).items()}
    # Forked, so that PyTorch and transformers are imported once.
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(rank, Path(sys.argv[1]), models), daemon=True)
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(240)
    sys.exit(any(rank.exitcode != 0 for rank in ranks))
