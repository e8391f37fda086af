"""The operations that models are made of. `reference` and `cuda` each provide all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from baton.kernels.batch import Batch, Progress, SampleBatch
from baton.kernels.latent import Chosen, IndexSpec, Latents, LatentSpec
from baton.kernels.lora import Lora
from baton.kernels.matrix import Matrix
from baton.kernels.streams import Mixer, Streams
from baton.kernels.windowed import History, WindowMemory, WindowSpec

NOT_FINITE = -1  # sampled in place of a token from a row with NaN, +inf or nothing but -inf
REJECTED = -2  # in place of a token that was sampled behind a rejected draft
# A token's log decay counts as no less. What that leaves is lost in float32's rounding, while a
# huge term would swamp the others in a running sum.
FORGOTTEN = -30.0

# SwiGLU takes the gate's columns and then those of the up projection, and gives half as many.
Activation = Literal["swiglu", "relu2"]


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


class ExpertStack(NamedTuple):
    """Neighbouring experts of one width and format."""

    first: int
    up: Matrix  # [experts, inner, width], or twice the rows with a gate
    down: Matrix  # [experts, width, inner]

    @property
    def end(self) -> int:
        return self.first + len(self.down.values)


@dataclass(frozen=True, slots=True)
class Routing:
    """How the router's scores for a token become the weights of the experts that it chooses."""

    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalize: bool = True  # the chosen experts' weights add up to 1
    scale: float = 1.0  # and are then multiplied by this
    groups: int = 1  # of neighbouring experts. A group is as good as the sum of its two best
    top_groups: int = 1  # that a token may choose from
    float32: bool = False  # the router's weights and scores are not rounded to the model's dtype


@dataclass(slots=True)
class ExpertsSpec:
    """One layer. The routed experts come first, and every token uses all that follow them."""

    routed: int
    per_token: int  # of the routed ones
    routing: Routing
    gated: bool  # the others are weighted by the sigmoid of score number `routed`, or else by 1
    # [terms, scores, hidden] in the model's dtype. A second term has what float32 weights lose in
    # the first, so that tensor cores give their scores.
    router: Tensor
    stacks: Sequence[ExpertStack]
    bias: Tensor | None = None  # [routed] float32, added to the weights only to choose by them
    activation: Activation = "swiglu"
    limit: float | None = None  # as in `Kernels.activate`
    chosen: Tensor | None = None  # [tokens, per_token] in a step whose scores only give the weights

    @property
    def repeats(self) -> int:
        """How often one token may take one expert."""
        return 1 if self.chosen is None else self.per_token

    @property
    def total(self) -> int:
        return self.stacks[-1].end

    @property
    def active(self) -> int:
        return self.per_token + self.total - self.routed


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
