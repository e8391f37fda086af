"""The router of a mixture of experts: its settings and its weights, which every rank has whole."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.mlp import Routing
from baton.loading.config import Config, require
from baton.loading.weights import Weights

ALIGNED_SCORES = 8  # or cuBLAS takes a slow kernel


def sigmoid_routing(config: Config) -> Routing:
    """DeepSeek-V3's, which Kimi and Nemotron share. `transformers` gives them the same keys."""
    routed, per_token = config.num_local_experts, config.num_experts_per_tok
    groups, top_groups = config.n_group, config.topk_group
    size, rest = divmod(routed, groups) if groups and top_groups else (0, 0)
    if rest or size < 2 or top_groups > groups or top_groups * size < per_token:
        raise SetupError(
            f"With n_group={groups} and topk_group={top_groups}, a token cannot choose "
            f"{per_token} of {routed} experts: use the config that came with these weights."
        )
    scale = float(config.routed_scaling_factor)
    return Routing("sigmoid", bool(config.norm_topk_prob), scale, groups, top_groups, float32=True)


def softplus_routing(config: Config) -> Routing:
    """DeepSeek-V4's."""
    require(config, "scoring_func", "sqrtsoftplus")
    require(config, "topk_method", "noaux_tc", None)
    require(config, "norm_topk_prob", True, None)
    routed, per_token = config.num_local_experts, config.num_experts_per_tok
    if not 0 < per_token <= routed:
        raise SetupError(
            f"A token cannot choose {per_token} of {routed} experts: "
            "use the config that came with these weights."
        )
    return Routing("sqrtsoftplus", scale=float(config.routed_scaling_factor), float32=True)


def load_router(weights: Weights, scores: dict[str, int], hidden: int, routing: Routing) -> Tensor:
    """As `ExpertsSpec.router`, from modules that each give so many scores."""
    dtype = torch.float32 if routing.float32 else weights.dtype
    own = replace(weights.unrounded(), dtype=dtype)
    whole = torch.cat([own.matrix(name, (n, hidden)).widened(dtype) for name, n in scores.items()])
    return as_terms(F.pad(whole, (0, 0, 0, -len(whole) % ALIGNED_SCORES)), weights.dtype)


def as_terms(whole: Tensor, dtype: torch.dtype) -> Tensor:
    """A stack in that dtype: the rounded weights, and then what they lost, if anything."""
    rounded = whole.to(dtype)
    rest = (whole - rounded).to(dtype)
    exact = dtype == whole.dtype or not (rest.is_meta or rest.any())
    return rounded[None] if exact else torch.stack([rounded, rest])


def load_bias(weights: Weights, router: str, routed: int, routing: Routing) -> Tensor | None:
    if routing.scoring == "softmax":
        return None
    bias = weights.tensor(f"{router}.e_score_correction_bias", routed)
    # A random one would outweigh random scores, and all rows would read the same few experts.
    return bias if weights.stored else bias.zero_()


def load_table(weights: Weights, router: str, shape: tuple[int, int], routed: int) -> Tensor:
    """Of hash routing: the experts of each token id."""
    name, (vocab, per_token) = f"{weights.prefix}{router}.tid2eid", shape
    if not weights.stored:
        first = torch.arange(vocab, dtype=torch.int32, device=weights.device)[:, None]
        steps = torch.arange(per_token, dtype=torch.int32, device=weights.device)
        return (first + steps * (routed // per_token)) % routed
    table = weights.stored.read(name, shape, ("I64", "I32"), ())
    if table.min() < 0 or table.max() >= routed:
        raise SetupError(
            f"{weights.stored.full_name(name)} names experts beyond the {routed} in config.json: "
            "use the config that came with these weights."
        )
    return table.to(weights.device, torch.int32, copy=True)
