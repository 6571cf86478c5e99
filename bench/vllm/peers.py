"""vLLM's own two ways to change weights, as methods of its worker."""

import time
from pathlib import Path
from typing import Any

import torch
import vllm_in_place
from blake3 import blake3
from safetensors.torch import load_file
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)


class Extension(vllm_in_place.Extension):
    def stage_peers(self: Any, folder: str) -> None:
        """Reads the next version into memory, so that neither pause waits for a file."""
        whole = load_file(Path(folder, "whole.safetensors"))
        self.whole = {name: tensor.clone() for name, tensor in whole.items()}
        self.patches = []
        for name, indices in load_file(Path(folder, "indices.safetensors")).items():
            tensor = self.whole[name]
            values = tensor.view(-1)[indices]
            self.patches.append(
                CheckpointWeightPatch(name, tensor.shape, tensor.dtype, values, indices.clone())
            )

    def patch_by_vllm(self: Any) -> None:
        model = self.get_model()
        load_checkpoint_weight_patches(model, self.patches, validate_unique_indices=False)

    def reload_by_vllm(self: Any) -> None:
        self.reload_weights(weights_iterator=self.whole.items())

    def hash_parameters(self: Any) -> str:
        digest = blake3()
        for parameter in self.get_model().parameters():
            digest.update(parameter.data.view(-1).view(torch.uint8).numpy())
        return digest.hexdigest()

    def cpu_seconds(self) -> float:
        return time.thread_time()
