"""Qwen3.5's vision tower, and the three-axis rotary positions that images have in the text."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from baton.kernels.matrix import Matrix
from baton.layers.linear import Linear
from baton.loading.config import Config, require
from baton.loading.images import ImageSettings
from baton.loading.weights import Weights

EPS = 1e-6
# Not cuDNN's, which compiles anew for each size of image.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class VisionTower:
    def __init__(
        self,
        config: Config,
        settings: ImageSettings,
        weights: Weights,
        rotation: Tensor,
        sections: Sequence[int],
    ) -> None:
        """`rotation` is the text's table, and `sections` its pairs for time, row and column."""

        def norm(name: str) -> tuple[Tensor, Tensor]:
            return weights.table(f"{name}.weight", width), weights.table(f"{name}.bias", width)

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            loaded = Linear.whole(weights, name, outputs, inputs, bias=True)
            self.nbytes += loaded.nbytes
            return loaded

        require(config, "hidden_act", "gelu_pytorch_tanh")
        width, inner = config.hidden_size, config.intermediate_size
        self.settings = settings
        self.nbytes = 0
        self._heads, self._patch = config.num_heads, config.patch_size
        self._merge = config.spatial_merge_size
        self._theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
        self._rotation = rotation
        self._dtype = weights.dtype

        # A still image is shown as that many equal frames, so their weights add up.
        shape = width, 3, config.temporal_patch_size, self._patch, self._patch
        kernel = weights.tensor("patch_embed.proj.weight", *shape).sum(2).flatten(1)
        bias = weights.table("patch_embed.proj.bias", width)
        self._embed = Linear([Matrix(kernel.to(weights.dtype))], bias)
        places = config.num_position_embeddings
        table = weights.tensor("pos_embed.weight", places, width)
        self._places = table.T.reshape(1, width, math.isqrt(places), -1)
        self._blocks = [
            (
                norm(f"blocks.{index}.norm1"),
                linear(f"blocks.{index}.attn.qkv", 3 * width, width),
                linear(f"blocks.{index}.attn.proj", width, width),
                norm(f"blocks.{index}.norm2"),
                linear(f"blocks.{index}.mlp.linear_fc1", inner, width),
                linear(f"blocks.{index}.mlp.linear_fc2", width, inner),
            )
            for index in range(config.depth)
        ]
        merged = width * self._merge**2
        self._merger = (
            norm("merger.norm"),
            linear("merger.linear_fc1", merged, merged),
            linear("merger.linear_fc2", config.out_hidden_size, merged),
        )
        self._mean, self._std = (
            torch.tensor(values, device=weights.device) for values in (settings.mean, settings.std)
        )

        # Which of (time, row, column) turns each pair of the text's dimensions: they take turns.
        pairs = range(rotation.shape[1] // 2)
        axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]
        self._axes = torch.tensor(axes * 2, device=weights.device)

    def encode(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3] bytes to [rows, columns, hidden] of token embeddings."""
        patch, merge = self._patch, self._merge
        rows, columns = pixels.shape[0] // patch, pixels.shape[1] // patch
        scaled = ((pixels / 255 - self._mean) / self._std).to(self._dtype)
        patches = scaled.view(rows, patch, columns, patch, 3).permute(0, 2, 4, 1, 3)
        places = F.interpolate(self._places, (rows, columns), mode="bilinear", align_corners=True)
        x = self._embed(patches.reshape(rows * columns, -1))
        x += places[0].flatten(1).T
        width = x.shape[1]
        cos, sin = _patch_rotation(rows, columns, width // self._heads, self._theta, x.device)

        for norm1, qkv, proj, norm2, fc1, fc2 in self._blocks:
            mixed = qkv(F.layer_norm(x, (width,), *norm1, EPS))
            heads = mixed.view(len(x), 3 * self._heads, -1)
            qk, v = heads[:, : 2 * self._heads], heads[:, 2 * self._heads :]
            qk = torch.addcmul(qk * cos, qk.roll(qk.shape[2] // 2, 2), sin).to(x.dtype)
            q, k, v = (each.transpose(0, 1)[None] for each in (*qk.chunk(2, 1), v))
            with sdpa_kernel(BACKENDS):
                found = F.scaled_dot_product_attention(q, k, v)[0]
            x += proj(found.transpose(0, 1).flatten(1))
            lifted = fc1(F.layer_norm(x, (width,), *norm2, EPS))
            x += fc2(F.gelu(lifted, approximate="tanh"))

        norm, fc1, fc2 = self._merger
        x = F.layer_norm(x, (width,), *norm, EPS)
        cells = x.view(rows // merge, merge, columns // merge, -1).transpose(1, 2).flatten(2)
        return fc2(F.gelu(fc1(cells)))

    def text_rotation(self, positions: Tensor) -> Tensor:
        """The text's rotary table for [tokens, 3] positions, a row for each token."""
        return self._rotation.gather(0, positions[:, self._axes])


def _patch_rotation(
    rows: int, columns: int, dim: int, theta: float, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Half of a head's pairs turn with the patch's row and half with its column."""
    frequency = 1.0 / theta ** (torch.arange(0, dim // 2, 2, device=device) / (dim // 2))
    places = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (rows, columns)))
    angle = (places[:, :, None] * frequency).flatten(1)[:, None]
    return angle.cos().repeat(1, 1, 2), torch.cat([-angle.sin(), angle.sin()], dim=2)
