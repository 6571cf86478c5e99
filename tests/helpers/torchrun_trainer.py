"""Two steps of a transformers model under FSDP2, on rollouts, resuming if there is a checkpoint.

torchrun --nproc-per-node N torchrun_trainer.py HUB OUT
"""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import sparrowrl
import tiny

HUB, OUT = sys.argv[1], Path(sys.argv[2])


def make_model():
    """257 tokens divide unevenly, and two experts leave a third rank none."""
    return tiny.make_model("qwen3_moe", num_experts=2)


def describe_version(run, model):
    """Also saves the model as transformers would."""
    version, whole = run.wait(), make_model()
    whole.load_state_dict({name: each.full_tensor() for name, each in model.state_dict().items()})
    if distributed.get_rank() == 0:
        whole.bfloat16().save_pretrained(OUT / f"version-{version.number}")
    return vars(version)


def fail_on_one_rank(run, group):
    """Every rank must hear of it, and stay in step with the others."""
    is_last = distributed.get_rank() == distributed.get_world_size() - 1
    with pytest.raises(sparrowrl.InvalidError, match="0 logprobs for"):
        run.logprob_gaps([(group, group.rollouts[0], [])] if is_last else [])
    with pytest.raises(sparrowrl.InvalidError, match="not a finite number"):
        next(run.batches(["held out"], size=1, group=1, reward=lambda *_: None))


def main():
    model, saved = make_model(), OUT / "checkpoint"
    for module in (*model.model.layers, model):
        fully_shard(module)
    if resuming := saved.exists():
        state = get_model_state_dict(model)
        dcp.load(state, checkpoint_id=saved)
        set_model_state_dict(model, state)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with sparrowrl.Trainer(HUB, model, tokenizer=tiny.make_tokenizer(), timeout=300) as run:
        versions, batches = [describe_version(run, model)], []
        if resuming:
            run.load_state_dict(json.loads((saved / "run.json").read_text()))
        prompts = [f"p{index}" for index in range(20)]
        for batch in itertools.islice(run.batches(prompts, size=2, group=3, max_lag=0), 2):
            batches.append([[group.prompt, group.rollouts[0].text] for group in batch])
            fail_on_one_rank(run, batch.groups[0])
            tokens = torch.tensor(
                [batch.groups[0].rollouts[distributed.get_rank()].completion_tokens]
            )
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.publish(behind=optimizer if len(batches) == 1 else False)
            versions.append(describe_version(run, model))
        dcp.save(get_model_state_dict(model), checkpoint_id=saved)
        if distributed.get_rank() == 0:
            (saved / "run.json").write_text(json.dumps(run.state_dict()))
    note = OUT / f"on-{distributed.get_world_size()}.{distributed.get_rank()}.json"
    note.write_text(json.dumps({"versions": versions, "batches": batches}))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    main()
    distributed.barrier()
    distributed.destroy_process_group()
