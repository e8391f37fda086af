"""The RMS norms of a family."""

from dataclasses import dataclass

from baton.kernels.interface import Norm
from baton.loading.weights import Weights


@dataclass(frozen=True)
class NormConfig:
    size: int
    eps: float
    zero_centered: bool = False  # it multiplies by one more than the stored weight

    def load(self, weights: Weights, name: str) -> Norm:
        return Norm(weights.tensor(f"{name}.weight", self.size) + self.zero_centered, self.eps)
