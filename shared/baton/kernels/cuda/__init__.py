"""The GPU path: Triton kernels, cuBLAS for large products, and FlashInfer's DeltaNet scan.

The Triton kernels also run on a CPU under TRITON_INTERPRET=1, in float32.
"""

from baton.kernels.cuda.attend_chosen import attend_chosen
from baton.kernels.cuda.attend_window import attend_window
from baton.kernels.cuda.attention import attention, rotate_and_store
from baton.kernels.cuda.by_group import linear_by_group
from baton.kernels.cuda.compress import store_window
from baton.kernels.cuda.convolution import convolve
from baton.kernels.cuda.delta_net import delta_net
from baton.kernels.cuda.draft import draft
from baton.kernels.cuda.experts import add_experts, mix_experts
from baton.kernels.cuda.history import keep_history, settle_history
from baton.kernels.cuda.indexer import choose, index
from baton.kernels.cuda.journal import settle_state, settle_window
from baton.kernels.cuda.latent import latent_attention
from baton.kernels.cuda.linear import activate, add_linear, embed, linear, linear_activated, logits
from baton.kernels.cuda.low_rank import linear_each
from baton.kernels.cuda.mamba2 import gated_norm, mamba2
from baton.kernels.cuda.norm import normalize
from baton.kernels.cuda.rows import accept, place_rows
from baton.kernels.cuda.sample import sample
from baton.kernels.cuda.streams import mix_streams

__all__ = [
    "accept",
    "activate",
    "add_experts",
    "add_linear",
    "attend_chosen",
    "attend_window",
    "attention",
    "choose",
    "convolve",
    "delta_net",
    "draft",
    "embed",
    "gated_norm",
    "index",
    "keep_history",
    "latent_attention",
    "linear",
    "linear_activated",
    "linear_by_group",
    "linear_each",
    "logits",
    "mamba2",
    "mix_experts",
    "mix_streams",
    "normalize",
    "place_rows",
    "rotate_and_store",
    "sample",
    "settle_history",
    "settle_state",
    "settle_window",
    "store_window",
]
