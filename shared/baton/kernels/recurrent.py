"""What the kernels of Gated DeltaNet, KDA and Mamba-2 take."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

# A token's log decay counts as no less. What that leaves is lost in float32's rounding, while a
# huge term would swamp the others in a running sum.
FORGOTTEN = -30.0


class DeltaInputs(NamedTuple):
    """Columns of one product, but for KDA's z and a."""

    qkv: Tensor
    z: Tensor  # of the output's gate
    b: Tensor  # of the update's strength
    a: Tensor  # of the decay


@dataclass(slots=True)
class DeltaNetSpec:
    """One layer of Gated DeltaNet or of KDA."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [width, channels] float32, over q, k and v
    decay_rate: Tensor  # [value_heads] float32: exp(A_log)
    dt_bias: Tensor  # float32, one for each decay
    norm: Tensor  # [value_dim] float32
    eps: float
    kda: bool = False  # a head has a decay for each channel of its keys, and its gate is a sigmoid

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class RecurrentMemory(NamedTuple):
    """Views of the pools. For settling, each has layers as its second dimension.

    A decode row leaves its slot alone, and appends each token's key k, update u and running sum G
    of log decay to its journal. Rejected drafts are simply not counted among its entries:

        S_t = exp(G_t) S_0 + sum_j exp(G_t - G_j) u_j k_j^T
    """

    state: Tensor  # [slots, heads, value_dim, key_dim] float32
    window: Tensor  # [slots, width - 1, channels] the convolution's last inputs
    # The journal, by seat.
    ring: Tensor  # [seats, tokens, channels] of the convolution's inputs
    keys: Tensor  # [seats, key_heads, steps, key_dim] float32
    updates: Tensor  # [seats, heads, steps, value_dim] float32
    decays: Tensor  # [seats, heads, steps] float32. KDA's have key_dim too, and scale S's columns


@dataclass(slots=True)
class Mamba2Spec:
    """One layer. Its input holds, side by side, z, u, b, c and dt."""

    heads: int
    groups: int  # of heads that share b, c and a norm
    head_dim: int
    state_dim: int
    conv: Tensor  # [width, channels] float32, over u, b and c
    conv_bias: Tensor  # [channels] float32
    decay_rate: Tensor  # [heads] float32: exp(A_log)
    dt_bias: Tensor  # [heads] float32
    dt_limit: tuple[float, float]
    skip: Tensor  # [heads] float32: D
    norm: Tensor  # [inner] float32
    eps: float

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.groups * self.state_dim
