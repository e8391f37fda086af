"""Several residual streams, which are mixed around every layer (hyper-connections).

A layer reads a weighted sum of the streams. Afterwards each stream is a weighted sum of them all
and of the layer's result. All those weights, the gates, are a function of the token's streams.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Mixer:
    """Gives the gates of one layer, or of the head, which only reads.

    For n streams the first n scores are for reading. A layer has n more for its result, and then
    n by n from stream to stream, which Sinkhorn's rounds make doubly stochastic.
    """

    weights: Tensor  # [terms, scores, streams * hidden], as `ExpertsSpec.router`
    scale: Tensor  # [scores] float32
    base: Tensor  # [scores] float32
    norm_eps: float
    eps: float
    rounds: int


class Streams(NamedTuple):
    """As they were before the layer that is running, if one is."""

    values: Tensor  # [tokens, streams, hidden], whose first two strides may be anything
    gates: Tensor | None = None  # [tokens, 1 + streams, streams] float32: the result's row is first
    result: Tensor | None = None  # [tokens, hidden]
