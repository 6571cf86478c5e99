"""Stands in for SGLang's compiled kernels, which it imports. On this path it calls only one."""

import torch


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def random_bits(
    seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor
) -> torch.Tensor:
    """Seeded sampling needs only random rows that follow from their seeds and positions."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(key)) for key in keys)
    return torch.stack([torch.randint(2**32, columns.shape, generator=each) for each in generators])


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is only a stand-in")

    return missing
