"""Plain torch: the CPU path, and the reference for every CUDA kernel."""

from baton.kernels.reference.attention import attention
from baton.kernels.reference.delta_net import delta_net, settle_delta_net
from baton.kernels.reference.experts import add_experts
from baton.kernels.reference.linear import add_linear, embed, linear, linear_swiglu, logits, swiglu
from baton.kernels.reference.mamba2 import gated_norm, mamba2
from baton.kernels.reference.sample import sample

__all__ = [
    "add_experts",
    "add_linear",
    "attention",
    "delta_net",
    "embed",
    "gated_norm",
    "linear",
    "linear_swiglu",
    "logits",
    "mamba2",
    "sample",
    "settle_delta_net",
    "swiglu",
]
