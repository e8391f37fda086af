"""The table of rotary position embeddings."""

import math
from typing import Any

import torch
from torch import Tensor

from baton.errors import SetupError


def rotation_table(
    config: dict[str, Any], head_dim: int, positions: int, device: torch.device
) -> Tensor:
    """[positions, rotary_dim]: the cosines, then the sines."""
    # Older configs keep these settings at the top level and under `rope_scaling`.
    rope = config | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    dim = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    frequency = 1.0 / rope.get("rope_theta", 10000.0) ** (torch.arange(0, dim, 2).float() / dim)
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "linear":
            frequency /= rope["factor"]
        case "llama3":
            # Fast dimensions stay, slow ones are stretched by `factor`, and the rest are blended.
            turns = frequency * rope["original_max_position_embeddings"] / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequency = (1 - kept) * frequency / rope["factor"] + kept * frequency
        case other:
            raise SetupError(f"RoPE scaling {other!r} is not supported: use default or llama3.")
    angle = torch.arange(positions, device=device).float()[:, None] * frequency.to(device)
    return torch.cat([angle.cos(), angle.sin()], dim=1)


def no_rotation(positions: int, device: torch.device) -> Tensor:
    """For attention without RoPE: one pair of dimensions, turned by an angle of zero."""
    return torch.tensor([1.0, 0.0], device=device).repeat(positions, 1)
