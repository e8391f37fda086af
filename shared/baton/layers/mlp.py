"""The feed-forward layer: SwiGLU, or ReLU² with no gate. Ranks divide its inner dimension."""

from dataclasses import dataclass, replace

from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Norm
from baton.kernels.mlp import Activation
from baton.layers.layer import Cache, Layer
from baton.layers.linear import Linear, Projection
from baton.layers.residual import Residual
from baton.loading.weights import Weights
from baton.parallel.rank import Span, channels


@dataclass(frozen=True)
class MLPConfig:
    hidden: int
    inner: int
    bias: bool = False
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # or one module, with the gate's rows first
    down: str = "down_proj"
    activation: Activation = "swiglu"
    limit: float | None = None  # as in `Kernels.activate`

    def load(self, weights: Weights, own: Span | None = None) -> tuple[Linear, Linear]:
        """`own` are the channels to read, if not the rank's usual share."""
        inner = replace(channels(self.inner), own=own)
        parts = [inner] * (2 // len(self.gate_up) if self.activation == "swiglu" else 1)
        halves = [half for module in self.gate_up for half in Projection.split(module, *parts)]
        return (
            Linear.by_outputs(weights, halves, self.hidden, self.bias),
            Linear.by_inputs(weights, self.down, self.hidden, inner, self.bias),
        )


class MLP(Layer):
    def __init__(self, config: MLPConfig, weights: Weights, norm: Norm) -> None:
        self.norm = norm
        self.linears = self.gate_up, self.down = config.load(weights)
        self._activation = config.activation, config.limit

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        inner = self.gate_up.project_activated(stream.normed, *self._activation, ops)
        stream.add_linear(inner, self.down)
