"""Qwen3.5's vision tower, and the three-axis rotary positions that images have in the text."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.loading.images import ImageSettings
from baton.loading.source import ModelSource
from baton.models.weights import Weights

PREFIX = "model.visual"
EPS = 1e-6
# Not cuDNN's, which compiles anew for each size of image.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Affine = tuple[Tensor, Tensor]


class VisionTower:
    def __init__(
        self, source: ModelSource, settings: ImageSettings, weights: Weights, rotation: Tensor
    ) -> None:
        def affine(name: str, *shape: int) -> Affine:
            weight = weights.matrix(f"{PREFIX}.{name}.weight", *shape)
            return weight, weights.matrix(f"{PREFIX}.{name}.bias", shape[0])

        config: dict[str, Any] = source.config["vision_config"]
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.settings = settings
        self._heads, self._patch = config["num_heads"], config["patch_size"]
        self._merge = config["spatial_merge_size"]
        self._rotation = rotation

        # A still image is shown as that many equal frames, so their weights add up.
        frames = config["temporal_patch_size"]
        name = f"{PREFIX}.patch_embed.proj"
        kernel = weights.exact(f"{name}.weight", width, 3, frames, self._patch, self._patch)
        bias = weights.matrix(f"{name}.bias", width)
        self._embed = kernel.sum(2).flatten(1).to(weights.dtype), bias
        places = config["num_position_embeddings"]
        table = weights.exact(f"{PREFIX}.pos_embed.weight", places, width)
        self._places = table.T.reshape(1, width, math.isqrt(places), -1)
        self._blocks = [
            (
                affine(f"blocks.{index}.norm1", width),
                affine(f"blocks.{index}.attn.qkv", 3 * width, width),
                affine(f"blocks.{index}.attn.proj", width, width),
                affine(f"blocks.{index}.norm2", width),
                affine(f"blocks.{index}.mlp.linear_fc1", inner, width),
                affine(f"blocks.{index}.mlp.linear_fc2", width, inner),
            )
            for index in range(config["depth"])
        ]
        merged = width * self._merge**2
        self._merger = (
            affine("merger.norm", width),
            affine("merger.linear_fc1", merged, merged),
            affine("merger.linear_fc2", config["out_hidden_size"], merged),
        )
        self._mean, self._std = (
            torch.tensor(values, device=weights.device) for values in (settings.mean, settings.std)
        )

        # Which of (time, row, column) turns each pair of the text's dimensions: they take turns.
        rope = source.text_config.get("rope_parameters") or {}
        sections = rope.get("mrope_section", [11, 11, 10])
        pairs = range(rotation.shape[1] // 2)
        axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]
        self._axes = torch.tensor(axes * 2, device=weights.device)

    def encode(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3] bytes to [rows, columns, hidden] of token embeddings."""
        patch, merge = self._patch, self._merge
        rows, columns = pixels.shape[0] // patch, pixels.shape[1] // patch
        scaled = ((pixels / 255 - self._mean) / self._std).to(self._embed[0].dtype)
        patches = scaled.view(rows, patch, columns, patch, 3).permute(0, 2, 4, 1, 3)
        places = F.interpolate(self._places, (rows, columns), mode="bilinear", align_corners=True)
        x = F.linear(patches.reshape(rows * columns, -1), *self._embed)
        x += places[0].flatten(1).T
        width = x.shape[1]
        cos, sin = _patch_rotation(rows, columns, width // self._heads, x.device)

        for norm1, qkv, proj, norm2, fc1, fc2 in self._blocks:
            mixed = F.linear(F.layer_norm(x, (width,), *norm1, EPS), *qkv)
            heads = mixed.view(len(x), 3 * self._heads, -1)
            qk, v = heads[:, : 2 * self._heads], heads[:, 2 * self._heads :]
            qk = torch.addcmul(qk * cos, qk.roll(qk.shape[2] // 2, 2), sin).to(x.dtype)
            q, k, v = (each.transpose(0, 1)[None] for each in (*qk.chunk(2, 1), v))
            with sdpa_kernel(BACKENDS):
                found = F.scaled_dot_product_attention(q, k, v)[0]
            x += F.linear(found.transpose(0, 1).flatten(1), *proj)
            lifted = F.linear(F.layer_norm(x, (width,), *norm2, EPS), *fc1)
            x += F.linear(F.gelu(lifted, approximate="tanh"), *fc2)

        norm, fc1, fc2 = self._merger
        x = F.layer_norm(x, (width,), *norm, EPS)
        cells = x.view(rows // merge, merge, columns // merge, -1).transpose(1, 2).flatten(2)
        return F.linear(F.gelu(F.linear(cells, *fc1)), *fc2)

    def text_rotation(self, positions: Tensor) -> Tensor:
        """The text's rotary table for [tokens, 3] positions, a row for each token."""
        return self._rotation.gather(0, positions[:, self._axes])


def _patch_rotation(rows: int, columns: int, dim: int, device: torch.device) -> Affine:
    """Half of a head's pairs turn with the patch's row and half with its column."""
    frequency = 1.0 / 10000.0 ** (torch.arange(0, dim // 2, 2, device=device) / (dim // 2))
    places = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (rows, columns)))
    angle = (places[:, :, None] * frequency).flatten(1)[:, None]
    return angle.cos().repeat(1, 1, 2), torch.cat([-angle.sin(), angle.sin()], dim=2)
