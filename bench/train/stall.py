"""How long publishing stalls a training loop: reading the weights at once, and behind training.

The two take turns in one process, on a real model with a real hub.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import sparrowrl
import stalls
from cluster import Hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=512, help="in a step's passes")
    flags = parser.parse_args()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, flags.tokens))

    def passes() -> None:
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    with (
        tempfile.TemporaryDirectory() as folder,
        Hub(Path(folder, "hub")) as hub,
        sparrowrl.Publisher(hub.trainer_url) as publisher,
    ):
        publisher.publish(model)
        steps = stalls.measure(publisher, model, optimizer, passes, rounds=flags.rounds)
        version = publisher.wait()
    header, rows = stalls.summarise(steps)
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    assert version is not None
    print(f"\nThe last step changed {version.changed / version.elements:.2%} of the weights.")


if __name__ == "__main__":
    main()
