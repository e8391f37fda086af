"""Gated DeltaNet: decode rows in one fused kernel, chunks through a scan."""

import triton
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.cuda.delta_chunks import run_chunks
from baton.kernels.cuda.delta_rows import run_rows
from baton.kernels.interface import DeltaNetSpec, RecurrentMemory


def delta_net(x: Tensor, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch) -> Tensor:
    dim = spec.key_dim
    if dim != spec.value_dim or dim != triton.next_power_of_2(dim) or len(spec.conv) != 4:
        raise SetupError(
            "The GPU kernels need DeltaNet keys and values of one size, a power of two, "
            "and a convolution of width 4: use --device cpu."
        )
    out = x.new_empty((len(x), spec.value_heads * dim))
    if batch.shape.chunks:
        run_chunks(x, spec, memory, batch, out)
    if batch.shape.rows:
        run_rows(x, spec, memory, batch, out)
    return out
