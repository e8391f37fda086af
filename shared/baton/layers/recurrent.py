"""What the recurrent layers have in common: a short convolution, float32 state, and a journal."""

from collections.abc import Sequence

from torch import Tensor

from baton.cache.layout import CacheLayout, CacheTensor
from baton.kernels.interface import Kernels
from baton.kernels.recurrent import RecurrentMemory
from baton.layers.layer import Cache, Layer
from baton.loading.weights import Weights
from baton.parallel.rank import Part
from baton.scheduler.step import JOURNAL_STEPS


class Recurrent(Layer):
    def settle(self, journals: Tensor, cache: Cache, ops: Kernels) -> None:
        memory = RecurrentMemory(*cache.values())
        ops.settle_state(memory, journals)
        ops.settle_window(memory.window, memory.ring, journals)


def load_taps(
    weights: Weights, channels: Sequence[Part], width: int, name: str = "conv1d"
) -> Tensor:
    """[width, this rank's channels]."""
    return weights.share(f"{name}.weight", channels, 1, width)[:, 0].T.contiguous()


def ring_tokens(conv_width: int, row_tokens: int) -> int:
    """Whichever of a row's drafts is rejected, the inputs before it are still in the ring."""
    return min(1 << (conv_width + row_tokens - 2).bit_length(), JOURNAL_STEPS)


def recurrent_layout(
    keys: Part,
    values: Part,
    channels: tuple[Part, ...],
    conv_width: int,
    dtype: str,
    row: int,
    kda: bool = False,
) -> CacheLayout:
    """In the order of `RecurrentMemory`. A decode row has up to `row` tokens."""

    def by_head(name: str, part: Part, *rest: int) -> CacheTensor:
        return CacheTensor(name, "float32", 1, (part.heads, *rest), parts=(part.of_width(1),))

    def inputs(name: str, tokens: int) -> CacheTensor:
        shape = tokens, sum(part.size for part in channels)
        return CacheTensor(name, dtype, 1, shape, parts=channels, axis=1)

    return CacheLayout(
        slot=(
            by_head("state", values, values.width, keys.width),
            inputs("window", conv_width - 1),
        ),
        journal=(
            inputs("new_inputs", ring_tokens(conv_width, row)),
            by_head("new_keys", keys, JOURNAL_STEPS, keys.width),
            by_head("new_updates", values, JOURNAL_STEPS, values.width),
            by_head("new_decays", values, JOURNAL_STEPS, *[keys.width] * kda),
        ),
    )
