"""What the recurrent layers have in common: a short convolution, and float32 state by head."""

from collections.abc import Sequence

from torch import Tensor

from baton.cache.layout import CacheTensor
from baton.loading.weights import Weights
from baton.parallel.rank import Part


def load_taps(weights: Weights, channels: Sequence[Part], width: int) -> Tensor:
    """[width, this rank's channels]."""
    return weights.share("conv1d.weight", channels, 1, width)[:, 0].T.contiguous()


def by_head(name: str, heads: int, *rest: int) -> CacheTensor:
    return CacheTensor(name, "float32", 1, (heads, *rest), parts=(Part(heads),))


def conv_inputs(name: str, dtype: str, tokens: int, channels: tuple[Part, ...]) -> CacheTensor:
    """The convolution's inputs for some tokens."""
    shape = tokens, sum(part.size for part in channels)
    return CacheTensor(name, dtype, 1, shape, parts=channels, axis=1)
