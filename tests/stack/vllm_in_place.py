"""Makes a CPU worker compute from its parameters, as a GPU worker does.

vLLM's CPU backend packs its matrices once, so a stock one is never patched. A worker that has this
extension packs them at every use. The kernels are the same, and so are their results.
"""

import os
from types import SimpleNamespace

from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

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
