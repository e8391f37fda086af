"""Rounds plain weights to FP8 or to 4 bits as they load. It needs no data.

It divides only by tensors: CUDA would divide by a number less exactly, and round unlike a CPU.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.matrix import E2M1, FP8_MAX, to_fp8, with_zeros
from baton.loading.schemes import MXFP4, Format

SMALLEST_SCALE = 2.0**-24  # for a block of zeros. Even float16 has it


def quantize(weights: Tensor, form: Format, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The codes, and [blocks of rows, blocks of columns] of scales."""
    (rows, columns), (height, width) = weights.shape, block
    padded = F.pad(weights, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    least = blocks.amin((1, 3), keepdim=True).float().clamp(max=0)
    most = blocks.amax((1, 3), keepdim=True).float().clamp(min=0)
    if form == MXFP4:
        # The least power of two with which the block's largest weight fits.
        needed = (torch.maximum(most, -least) * (1 / E2M1[-1])).clamp(min=SMALLEST_SCALE)
        exponents = needed.view(torch.int32) + (1 << 23) - 1 >> 23
        sizes = blocks.abs() / (exponents << 23).view(torch.float32)
        codes, scales = (blocks < 0).to(torch.uint8) << 3, exponents.to(torch.uint8)
        for lower, upper in pairwise(E2M1):
            codes += sizes > (lower + upper) / 2
    elif form.bits == 8:
        scales = (torch.maximum(most, -least) * (1 / FP8_MAX)).clamp(min=SMALLEST_SCALE)
        codes = to_fp8(blocks / scales)
    else:
        # Each group spans its own range. Its scale has 16 bits, in which the kernels multiply.
        scales = ((most - least) * (1 / 15)).clamp(min=SMALLEST_SCALE).bfloat16().float()
        zeros = (-least / scales).round().clamp(0, 15)
        codes = (blocks / scales).round_().add_(zeros).clamp_(0, 15).to(torch.uint8)
        scales = with_zeros(scales, zeros)
    return codes.view(padded.shape)[:rows, :columns], scales[:, 0, :, 0]
