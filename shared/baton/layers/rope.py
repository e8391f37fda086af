"""The table of rotary position embeddings, which all of a model's attention layers share."""

import math

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from baton.errors import SetupError
from baton.loading.config import Config

# Their frequencies do not depend on a sequence's length, so its cached keys stay right as it grows.
# Those of `dynamic` change only past max_position_embeddings, where sequences end.
SCALINGS = ("linear", "llama3", "yarn", "dynamic")


def rotation_table(
    config: Config, dim: int, positions: int, device: torch.device, label: str | None = None
) -> Tensor:
    """[positions, dim]: the cosines, then the sines. `dim` is how much of a head turns.

    `label` picks the settings, in a config that has several.
    """
    rope = config.rope_parameters[label] if label else config.rope_parameters
    if (kind := rope["rope_type"]) == "default":
        frequency, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    elif kind in SCALINGS:
        frequency, gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=label)
    else:
        raise SetupError(f"RoPE scaling {kind!r} is not supported: use {', '.join(SCALINGS)}.")
    angle = torch.arange(positions, device=device).float()[:, None] * frequency.to(device)
    return torch.cat([angle.cos(), angle.sin()], dim=1).mul_(gain)


def yarn_score_gain(config: Config) -> float:
    """DeepSeek's attention scales all of a score for YaRN, and not only the part that turns."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2


def partial_dim(config: Config, head_dim: int) -> int:
    """For the families that turn only the first part of each head."""
    return int(head_dim * config.rope_parameters.get("partial_rotary_factor", 1.0))


def no_rotation(positions: int, device: torch.device) -> Tensor:
    """For attention without RoPE: one pair of dimensions, turned by an angle of zero."""
    return torch.tensor([1.0, 0.0], device=device).repeat(positions, 1)
