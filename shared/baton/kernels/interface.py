"""The operations that models are made of. `reference` and `cuda` each provide all of them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from baton.kernels.batch import Batch, SampleBatch

NOT_FINITE = -1  # sampled in place of a token from a row with NaN, +inf or nothing but -inf


@dataclass(slots=True)
class Residual:
    """The stream that layers add to. Change it only through the `add_` operations."""

    values: Tensor  # [tokens, hidden]
    squares: Tensor | None = None  # [parts, rows] sums for the next norm, if they came for free


@dataclass(slots=True)
class AttentionSpec:
    """One layer. Its input holds, side by side, q, k, v and perhaps an output gate."""

    heads: int
    kv_heads: int
    head_dim: int
    gated: bool
    rotation: Tensor  # [positions, rotary_dim] float32: the cosines, then the sines
    q_norm: Tensor | None  # [head_dim] float32
    k_norm: Tensor | None
    eps: float


@dataclass(slots=True)
class DeltaNetSpec:
    """One layer. Its input holds, side by side, q, k, v, z, b and a."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [width, channels] float32, over q, k and v
    decay_rate: Tensor  # [value_heads] float32: exp(A_log)
    dt_bias: Tensor  # [value_heads] float32
    norm: Tensor  # [value_dim] float32
    eps: float

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(slots=True)
class DeltaNetMemory:
    """Views of the pools. For `settle_delta_net`, each has layers as its second dimension."""

    state: Tensor  # [slots, value_heads, value_dim, key_dim] float32
    window: Tensor  # [slots, width - 1, channels] the convolution's last inputs
    # The journal, by seat. The reference writes the slot on every step and leaves it empty.
    inputs: Tensor  # [seats, width, channels] a ring of the convolution's inputs
    keys: Tensor  # [seats, key_heads, steps, key_dim] float32
    updates: Tensor  # [seats, value_heads, steps, value_dim] float32
    decays: Tensor  # [seats, value_heads, steps] float32: the running sum of log decay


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
    sharers: int = 1  # ranks that each have a piece of its group

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.groups * self.state_dim


@dataclass(slots=True)
class ExpertsSpec:
    """One layer. The routed experts come first, and every token uses all that follow them."""

    routed: int
    per_token: int  # of the routed ones, weighted by the softmax of their scores
    gated: bool  # the others are weighted by the sigmoid of score number `routed`, or else by 1
    router: Tensor  # [scores, hidden]
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    eps: float

    @property
    def active(self) -> int:
        return self.per_token + len(self.down) - self.routed


class Kernels(Protocol):
    """`norm_` operations RMS-normalise their input first; the norm's weight is in the matrix."""

    def embed(self, table: Tensor, newest: Tensor, batch: Batch, out: Tensor) -> None:
        """`newest` has each seat's last sampled token."""

    def norm_linear(self, residual: Residual, weight: Tensor, eps: float) -> Tensor: ...

    def norm_swiglu(self, residual: Residual, weight: Tensor, eps: float) -> Tensor:
        """`weight` has the gate's rows, then those of the up projection."""

    def add_linear(self, residual: Residual, x: Tensor, weight: Tensor) -> None:
        """Add the product to `residual` in place."""

    def add_experts(self, residual: Residual, x: Tensor, spec: ExpertsSpec) -> None:
        """Normalise each row of `x`, and add what its experts make of it."""

    def logits(
        self, x: Tensor, rows: Tensor, norm: Tensor, weight: Tensor, eps: float, out: Tensor
    ) -> None:
        """Write float32 logits of the given rows. The head may be tied, so its norm is apart."""

    def attention(
        self, x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch
    ) -> Tensor:
        """Store the step's keys and values in [pages, page_tokens, kv_heads, head_dim]; attend."""

    def delta_net(
        self, x: Tensor, spec: DeltaNetSpec, memory: DeltaNetMemory, batch: Batch
    ) -> Tensor:
        """The convolution, the gated delta rule and the gated norm."""

    def settle_delta_net(self, memory: DeltaNetMemory, journals: Tensor) -> None:
        """Fold journals into their slots, in every layer. Each is a row (seat, slot, steps)."""

    def mamba2(
        self, x: Tensor, spec: Mamba2Spec, states: Tensor, windows: Tensor, batch: Batch
    ) -> Tensor:
        """The convolution and the scan. It keeps no journal."""

    def gated_norm(self, y: Tensor, z: Tensor, spec: Mamba2Spec) -> Tensor:
        """Of the scan's result, which it may overwrite."""

    def sample(self, logits: Tensor, batch: SampleBatch, newest: Tensor, out: Tensor) -> None:
        """Write each row's token to `out` and to its seat in `newest`.

        Top-k is applied first, then top-p to what is left, then min-p; ties stay or go together.
        The token is the allowed one with the greatest sum of scaled logit and Gumbel noise.
        """
