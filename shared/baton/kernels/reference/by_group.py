"""A block-diagonal product: each group of a matrix's rows reads its own run of the inputs."""

from torch import Tensor

from baton.kernels.matrix import Matrix


def linear_by_group(x: Tensor, matrix: Matrix) -> Tensor:
    inputs = x.unflatten(1, (-1, matrix.inputs)).transpose(0, 1)
    weights = matrix.widened(x.dtype).unflatten(0, (len(inputs), -1))
    return (inputs @ weights.mT).transpose(0, 1).flatten(1)
