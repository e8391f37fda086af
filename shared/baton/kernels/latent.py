"""What the kernels of latent attention (MLA) and of sparse attention take and give.

A token keeps one latent for all heads, from which a matrix makes each head's key and value. Folding
the keys' half of that matrix into the queries, and applying the values' half to the results, is
called absorbing it. What is left is attention whose keys and values are both the latent.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# What the GPU's kernels hold at once: an indexer's scores, and a long chunk's keys and values.
SCORES_AT_ONCE = EXPANDED_AT_ONCE = 1 << 26


class Latents(NamedTuple):
    """Pages, as [pages, entries, channels], or absorbed queries, as [tokens, heads, channels]."""

    latent: Tensor
    shared: Tensor | None  # more channels that all heads' keys share, and that are in no value


class Chosen(NamedTuple):
    """What each token attends to."""

    entries: Tensor  # [tokens, most] int32: page * entries to a page + offset
    counts: Tensor  # [tokens] int32: how many of those are filled in. For padding, none


@dataclass(slots=True)
class LatentSpec:
    """One layer. A head's query has `key_dim` channels, and then those for the shared keys."""

    up: Tensor  # [heads, key_dim + value_dim, latent]: from a latent to a key and a value
    key_dim: int
    norm: Tensor  # [latent] float32
    eps: float
    score_scale: float
    # As in AttentionSpec. It turns the shared channels, in neighbouring pairs.
    rotation: Tensor | None
    page_scale: float = 1.0  # pages in FP8 hold their numbers divided by this

    @property
    def key_up(self) -> Tensor:
        return self.up[:, : self.key_dim]

    @property
    def value_up(self) -> Tensor:
        return self.up[:, self.key_dim :]


@dataclass(slots=True)
class IndexSpec:
    """An indexer. Its input holds, side by side, a key and a weight for each head."""

    most: int  # entries that a token attends to
    longest: int  # the most tokens in a sequence
    norm: Tensor  # [2, dim] float32: the weight and the bias of the key's LayerNorm
    eps: float
    rotation: Tensor | None  # of a head's first channels
    interleaved: bool  # it pairs neighbours, and not the two halves
