"""Gated DeltaNet and KDA: decode rows through the journal, chunks through a scan."""

import triton
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.cuda import delta_token
from baton.kernels.cuda.delta_chunks import run_chunks
from baton.kernels.cuda.delta_rows import run_rows
from baton.kernels.recurrent import DeltaInputs, DeltaNetSpec, RecurrentMemory

MAX_KDA_DIM = 128  # the scan's blocks fill a processor's shared memory


def delta_net(x: DeltaInputs, spec: DeltaNetSpec, memory: RecurrentMemory, batch: Batch) -> Tensor:
    dim = spec.key_dim
    if dim != spec.value_dim or dim != max(triton.next_power_of_2(dim), 16) or len(spec.conv) != 4:
        raise SetupError(
            "The GPU kernels need DeltaNet's or KDA's keys and values of one size, a power of two "
            "from 16, and a convolution of width 4: use --device cpu."
        )
    if spec.kda and dim > MAX_KDA_DIM:
        raise SetupError(
            f"The GPU kernels need KDA heads of at most {MAX_KDA_DIM}: use --device cpu."
        )
    out = x.z.new_empty(x.z.shape)
    if batch.shape.chunks:
        run_chunks(x, spec, memory, batch, out)
    if batch.shape.rows:
        run = delta_token.run_tokens if delta_token.suits(spec, memory, batch) else run_rows
        run(x, spec, memory, batch, out)
    return out
