"""Makes a CPU worker compute from its parameters, as a GPU worker does.

vLLM's CPU backend packs its matrices once, so a stock one is never patched. A worker that has this
extension packs them at every use. The kernels are the same, and so are their results.
"""

import os
from types import SimpleNamespace

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

_pack_linear = utils.dispatch_cpu_unquantized_gemm
_apply_experts = cpu_moe.CPUUnquantizedExperts.apply


def _linear(layer, x, weight, bias=None):
    packed = SimpleNamespace(weight=weight)
    _pack_linear(packed, remove_weight=False)
    return packed.cpu_linear(x, weight, bias)


def _experts(self, *, w1, w2, **rest):
    w1, w2 = (cpu_moe.cpu_prepack_moe_weight(each, self.isa) for each in (w1, w2))
    return _apply_experts(self, w1=w1, w2=w2, **rest)


def _convolution(kernel):
    def packing_first(*, weight, **rest):
        packed = SimpleNamespace(weight=weight.detach())
        _pack_linear(packed, remove_weight=False)
        return kernel(weight=packed.weight, **rest)

    return packing_first


class _OnAnyDevice:
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None


class _Int8(_OnAnyDevice, linear.CutlassInt8ScaledMMLinearKernel):
    """Holds its weights as a GPU's kernel does, and multiplies with the CPU's."""

    def apply_weights(self, layer, x, bias=None):
        packed = torch.nn.Module()
        packed.weight = torch.nn.Parameter(layer.weight.t().clone(), requires_grad=False)
        packed.weight_scale, packed.logical_widths = layer.weight_scale, layer.logical_widths
        packed.bias = packed.input_scale = packed.input_zero_point = packed.azp_adj = None
        kernel = object.__new__(linear.CPUInt8ScaledMMLinearKernel)
        vars(kernel).update(vars(self))
        with set_default_torch_dtype(x.dtype):
            kernel.process_weights_after_loading(packed)
        return kernel.apply_weights(packed, x, bias)


class _Fp8(_OnAnyDevice, linear.CutlassFP8ScaledMMLinearKernel):
    """Holds its weights as a GPU's kernel does, and multiplies in plain PyTorch."""

    def apply_weights(self, layer, x, bias=None):
        weight = layer.weight.t().float() * layer.weight_scale
        return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


linear._POSSIBLE_INT8_KERNELS[PlatformEnum.CPU] = [_Int8]
linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [_Fp8]
# A GPU worker reloads in vLLM's default way.
os.environ.pop("VLLM_RELOAD_MODE", None)
for module in (utils, vocab_parallel_embedding):
    module.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: None
for name in ("_causal_conv1d_fwd_cpu", "_causal_conv1d_update_cpu"):
    setattr(gdn_attention, name, _convolution(getattr(gdn_attention, name)))
utils.cpu_unquantized_gemm = _linear
cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
cpu_moe.CPUUnquantizedExperts.apply = _experts


class Extension:
    def count_nans(self):
        return sum(int(each.isnan().sum()) for each in self.get_model().parameters())
