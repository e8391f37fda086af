"""The GPU path: Triton kernels, cuBLAS for large products, and FlashInfer's DeltaNet scan.

The Triton kernels also run on a CPU under TRITON_INTERPRET=1, in float32.
"""

from baton.kernels.cuda.attention import attention
from baton.kernels.cuda.delta_net import delta_net, settle_delta_net
from baton.kernels.cuda.experts import add_experts
from baton.kernels.cuda.linear import add_linear, embed, linear, linear_swiglu, logits, swiglu
from baton.kernels.cuda.mamba2 import gated_norm, mamba2
from baton.kernels.cuda.sample import sample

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
