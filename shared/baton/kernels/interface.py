"""The operations that models are made of. `reference` and `cuda` each provide all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from baton.kernels.batch import Batch, Progress, SampleBatch
from baton.kernels.latent import Chosen, IndexSpec, Latents, LatentSpec
from baton.kernels.lora import Lora
from baton.kernels.matrix import Matrix
from baton.kernels.mlp import Activation, ExpertsSpec
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, Mamba2Spec, RecurrentMemory
from baton.kernels.streams import Mixer, Streams
from baton.kernels.windowed import History, WindowMemory, WindowSpec

NOT_FINITE = -1  # sampled in place of a token from a row with NaN, +inf or nothing but -inf
REJECTED = -2  # in place of a token that was sampled behind a rejected draft


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # float32
    eps: float


@dataclass(slots=True)
class Normed:
    """Rows that are to be read through a norm. Whichever operation reads them applies it.

    An operation that has just written few rows may leave `weighted` and `squares`, so that the next
    product needs no kernel for the norm: it multiplies the first, and divides its result.
    """

    values: Tensor  # [tokens, hidden]
    norm: Norm
    weighted: Tensor | None = None  # `values` times the norm's weight
    squares: Tensor | None = None  # [parts, rows] partial sums of the squares of `values`
    adapter: Tensor | None = None  # [tokens] the place of each one's LoRA adapter, if any has one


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
    query_scale: float = 1.0  # beyond the usual 1 / sqrt(head_dim)
    # Pages in FP8 hold the keys and the values divided by these.
    key_scale: float = 1.0
    value_scale: float = 1.0
    first_position: int = 0  # that decode rows attend to: a draft head has no entry for position 0


class Kernels(Protocol):
    def place_rows(self, batch: Batch, progress: Progress, page_tokens: int, skipped: int) -> None:
        """Fill in the decode rows' part of `batch` from its plan, without their first tokens.

        Where that would skip all of a row's, its last is taken.
        """

    def embed(self, table: Tensor, scale: float, tokens: Tensor, out: Tensor) -> None:
        """Write the tokens' scaled rows of the table."""

    def normalize(self, x: Normed) -> Tensor:
        """For a reader that is no product."""

    def linear(self, x: Normed, matrices: Sequence[Matrix], lora: Lora | None = None) -> Tensor:
        """The products with each matrix, side by side."""

    def linear_activated(
        self, x: Normed, matrix: Matrix, activation: Activation, lora: Lora | None = None
    ) -> Tensor:
        """The activation of the product."""

    def linear_each(self, x: Tensor, matrices: Tensor, loras: Sequence[Lora | None]) -> Tensor:
        """[matrices, tokens, outputs]: each narrow, plain matrix takes its own run of columns."""

    def linear_by_group(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`x` has several runs of the matrix's width, and each meets its own group of rows."""

    def activate(self, x: Tensor, activation: Activation, limit: float | None = None) -> Tensor:
        """For a product with a bias or a limit, which caps SwiGLU's gate and the size of its up."""

    def add_linear(
        self, out: Normed, x: Tensor, matrix: Matrix, scale: float, lora: Lora | None = None
    ) -> None:
        """Add the scaled product to `out` in place."""

    def add_experts(self, out: Normed, x: Normed, spec: ExpertsSpec, scale: float) -> None:
        """Add what the experts make of each row of `x`, which may be the same rows as `out`."""

    def mix_experts(self, x: Normed, inputs: Tensor, spec: ExpertsSpec) -> Tensor:
        """What the experts that each row of `x` chooses make of its row of `inputs`."""

    def mix_streams(self, streams: Streams, mixer: Mixer, out: Normed) -> Streams:
        """Take in a layer's result. Write the next one's input, and give it zeros to add to."""

    def logits(self, x: Normed, rows: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Write float32 logits of the given rows."""

    def attention(
        self, x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch
    ) -> Tensor:
        """Store the step's keys and values in [pages, page_tokens, kv_heads, head_dim]; attend."""

    def rotate_and_store(
        self, x: Tensor, spec: AttentionSpec, keys: Tensor, values: Tensor, batch: Batch
    ) -> Tensor:
        """The first half of `attention`, which gives the queries."""

    def latent_attention(
        self,
        q: Tensor,
        x: Tensor,
        spec: LatentSpec,
        pages: Latents,
        batch: Batch,
        chosen: Chosen | None,
    ) -> Tensor:
        """Store the latents and shared keys that lie side by side in `x`; attend."""

    def attend_chosen(
        self, queries: Latents, pages: Latents, chosen: Chosen, scale: float, gain: float
    ) -> Tensor:
        """The middle of `latent_attention`. `gain` multiplies the results."""

    def index(self, q: Tensor, x: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Chosen:
        """Store the step's index keys in [pages, page_tokens, dim], rotate `q`, and `choose`."""

    def choose(
        self,
        queries: Tensor,
        weights: Tensor,
        keys: Tensor,
        batch: Batch,
        most: int,
        longest: int,
        tokens_per_entry: int = 1,
    ) -> Chosen:
        """Each token's best entries, of those that end with it or before, in their order.

        A score is the sum over the heads of weight * relu(query . key). Ties go to the earliest.
        """

    def store_window(
        self, x: Tensor, asking: Tensor | None, spec: WindowSpec, memory: WindowMemory, batch: Batch
    ) -> tuple[Tensor, Tensor | None]:
        """Fill decode rows' journals, and store the entries of the groups that end in the step.

        It gives the step's keys, and the indexer's queries `asking` with RoPE.
        """

    def attend_window(
        self,
        q: Tensor,
        keys: Tensor,
        spec: WindowSpec,
        memory: WindowMemory,
        batch: Batch,
        chosen: Chosen | None,
    ) -> Tensor:
        """Norm and turn [tokens, heads, dim] of queries, attend, and turn the results back.

        Unless some were chosen, a token attends to all the entries that end with it or before.
        """

    def keep_history(self, x: Tensor, ring: Tensor, batch: Batch) -> None:
        """Write each segment's slot: the ring of the slot before it, with its own last rows."""

    def settle_history(self, history: History, began: Tensor, journals: Tensor) -> None:
        """As `settle_state`."""

    def convolve(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        window: Tensor,
        ring: Tensor,
        batch: Batch,
    ) -> Tensor:
        """A short causal convolution. With a bias, SiLU follows."""

    def delta_net(
        self, x: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch
    ) -> Tensor:
        """The convolution, the gated delta rule and the gated norm."""

    def mamba2(self, x: Tensor, spec: Mamba2Spec, memory: RecurrentMemory, batch: Batch) -> Tensor:
        """The convolution and the scan."""

    def settle_state(self, memory: RecurrentMemory, journals: Tensor) -> None:
        """Fold journals into their slots, in every layer. Each is a row (seat, slot, steps)."""

    def settle_window(self, window: Tensor, ring: Tensor, journals: Tensor) -> None:
        """The same for a convolution's inputs."""

    def gated_norm(self, y: Tensor, z: Tensor, spec: Mamba2Spec) -> Tensor:
        """Of the scan's result, which it may overwrite."""

    def sample(self, logits: Tensor, batch: SampleBatch, newest: Tensor, out: Tensor) -> None:
        """Write each row's token to `out` and to its seat in `newest`.

        Top-k is applied first, then top-p to what is left, then min-p; ties stay or go together.
        The token is the allowed one with the greatest sum of scaled logit and Gumbel noise.
        """

    def draft(self, x: Tensor, head: Matrix, rough: Matrix | None, out: Tensor) -> None:
        """Write each row's likeliest token. `rough` is a smaller copy of the head, to search by."""

    def accept(self, sampled: Tensor, batch: Batch, progress: Progress) -> None:
        """Keep each row's samples while its drafts agree with them, and mark the rest REJECTED."""
