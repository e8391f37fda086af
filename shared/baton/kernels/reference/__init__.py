"""Plain torch: the CPU path, and the reference for every CUDA kernel."""

from baton.kernels.reference.attention import attention, rotate_and_store
from baton.kernels.reference.by_group import linear_by_group
from baton.kernels.reference.convolution import convolve
from baton.kernels.reference.delta_net import delta_net
from baton.kernels.reference.experts import add_experts, mix_experts
from baton.kernels.reference.indexer import choose, index
from baton.kernels.reference.journal import settle_state, settle_window
from baton.kernels.reference.latent import attend_chosen, latent_attention
from baton.kernels.reference.linear import (
    activate,
    add_linear,
    draft,
    embed,
    linear,
    linear_activated,
    linear_each,
    logits,
    normalize,
)
from baton.kernels.reference.mamba2 import gated_norm, mamba2
from baton.kernels.reference.rows import accept, place_rows
from baton.kernels.reference.sample import sample
from baton.kernels.reference.streams import mix_streams
from baton.kernels.reference.windowed import (
    attend_window,
    keep_history,
    settle_history,
    store_window,
)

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
