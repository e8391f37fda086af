"""What the kernels of an MLP and of a mixture of experts take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from baton.kernels.matrix import Matrix

# SwiGLU takes the gate's columns and then those of the up projection, and gives half as many.
Activation = Literal["swiglu", "relu2"]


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
