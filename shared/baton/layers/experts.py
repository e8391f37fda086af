"""A mixture of experts, perhaps with a shared one. Ranks divide every expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby

from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Norm
from baton.kernels.matrix import Matrix, stack
from baton.kernels.mlp import ExpertsSpec, ExpertStack, Routing
from baton.layers.layer import Cache, Layer
from baton.layers.linear import Linear, Projection, Share
from baton.layers.mlp import MLPConfig
from baton.layers.residual import Residual
from baton.layers.routing import load_bias, load_router, load_table
from baton.loading.weights import Weights
from baton.parallel.rank import Part, Span, channels


@dataclass(frozen=True)
class ExpertsConfig:
    """Modules are named from the layer's own place in the checkpoint."""

    routed: int
    per_token: int
    expert: MLPConfig  # where they are stored one by one, under `experts.N`
    routing: Routing = Routing()  # noqa: RUF009
    router: str = "gate"
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")  # or else so
    shared: MLPConfig | None = None
    shared_gate: str | None = None
    # The projections to the routed experts' width and back, if that is not the shared one's.
    latent: tuple[str, str] | None = None
    hashed_vocab: int = 0  # if a token's id chooses its experts, and its scores only weigh them

    @property
    def hidden(self) -> int:
        return (self.shared or self.expert).hidden

    @property
    def apart(self) -> bool:
        """Whether the shared expert is too unlike the others to run in their kernels."""
        return self.shared is not None and (self.shared.bias or self.latent is not None)


class Experts(Layer):
    def __init__(
        self, config: ExpertsConfig, weights: Weights, norm: Norm, shared: Weights | None = None
    ) -> None:
        self.norm = norm
        experts = list(_routed(config, weights))
        self.idle = experts[0][1].empty
        self._shared = list(_shared(config, shared)) if shared else []
        if not config.apart:
            experts += self._shared
        stacks: list[ExpertStack] = []
        for _, run in groupby(experts, key=lambda pair: [each.matrix.format for each in pair]):
            first = stacks[-1].end if stacks else 0
            matrices = ((gate_up.matrix, down.matrix) for gate_up, down in run)
            stacks.append(ExpertStack(first, *map(stack, zip(*matrices, strict=True))))

        scores = {config.router: config.routed}
        if config.shared_gate:
            scores[config.shared_gate] = 1
        hidden, activation = config.hidden, (config.expert.activation, config.expert.limit)
        router = load_router(weights, scores, hidden, config.routing)
        bias = self._table = None
        if config.hashed_vocab:
            shape = config.hashed_vocab, config.per_token
            self._table = load_table(weights, config.router, shape, config.routed)
        else:
            bias = load_bias(weights, config.router, config.routed, config.routing)
        gated = config.shared_gate is not None
        self.spec = ExpertsSpec(
            config.routed,
            config.per_token,
            config.routing,
            gated,
            router,
            stacks,
            bias,
            *activation,
        )

        # In a step with adapters the shared expert runs apart, as Linears over the same weights.
        self._routed = _without_shared(self.spec)
        for number, (gate_up, down) in enumerate(experts[config.routed :], config.routed):
            own = next(each for each in stacks if number < each.end)
            gate_up.matrices = [own.up[number - own.first]]
            down.matrices = [own.down[number - own.first]]
        self._gate: Linear | None = None
        if config.shared_gate:
            share = Share(
                weights.prefix + config.shared_gate, (1, hidden), [range(1)], range(hidden)
            )
            self._gate = Linear([Matrix(router[0, config.routed :][:1])], shares=[share])
        self._latent = _latent(config, weights)
        self.linears = [*chain(*self._shared), *self._latent, *filter(None, [self._gate])]
        self._apart = config.apart

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        x = stream.normed
        together = x.adapter is None and not self._apart
        spec = self.spec if together else self._routed
        if self._table is not None:
            spec = replace(spec, chosen=self._table.index_select(0, batch.token))
        if together:
            stream.add_experts(spec)
            return
        shared = [
            (up.project_activated(x, spec.activation, spec.limit, ops), down)
            for up, down in self._shared
        ]
        if self._gate:
            opening = self._gate.project(x, ops).sigmoid()
            shared = [(inner.mul_(opening), down) for inner, down in shared]
        if self._latent:
            narrowing, widening = self._latent
            mixed = ops.mix_experts(x, narrowing.project(x, ops), spec)
            stream.add_linear(mixed, widening, *shared)
        else:
            stream.add_experts(spec, *shared)

    def weight_bytes(self) -> int:
        total = self.spec.router.nbytes + (super().weight_bytes() if self._apart else 0)
        return total + sum(each.up.nbytes + each.down.nbytes for each in self.spec.stacks)


def _without_shared(spec: ExpertsSpec) -> ExpertsSpec:
    stacks = [
        ExpertStack(first, gate_up[: spec.routed - first], down[: spec.routed - first])
        for first, gate_up, down in spec.stacks
        if first < spec.routed
    ]
    return replace(spec, gated=False, stacks=stacks)


def _routed(config: ExpertsConfig, weights: Weights) -> Iterator[tuple[Linear, Linear]]:
    gate_up, down = config.stacked
    stacked = replace(config.expert, gate_up=(gate_up,), down=down)
    if weights.device.type == "meta":  # for sizes, one stands for all
        yield from [_read(config.expert, weights.at("experts.0"))] * config.routed
    elif weights.has_matrix(gate_up):
        yield from (_read(stacked, weights.one_of(n, config.routed)) for n in range(config.routed))
    else:
        yield from (_read(config.expert, weights.at(f"experts.{n}")) for n in range(config.routed))


def _shared(config: ExpertsConfig, weights: Weights) -> Iterator[tuple[Linear, Linear]]:
    """Cut into experts of the routed ones' width where it can be, to run in the same kernels.

    An MLP is a sum over its inner dimension, so that is just how ranks divide it.
    """
    if not (shared := config.shared):
        return
    inner = config.expert.inner
    own = weights.rank.holds(channels(inner))
    # In proportion to the rank's share of the others, so that it has some of both or of neither.
    first, end = (at * shared.inner // inner for at in (own.start, own.stop))
    pieces = 1 if config.apart or shared.inner % inner else shared.inner // inner
    width = (end - first) // pieces
    for piece in range(pieces):
        yield _read(shared, weights, range(first + piece * width, first + (piece + 1) * width))


def _latent(config: ExpertsConfig, weights: Weights) -> tuple[Linear, ...]:
    """Every rank has both whole. The second is linear, so it can take one rank's part of a sum."""
    if not (config.latent and config.shared):
        return ()
    (into, back), bias = config.latent, config.shared.bias
    whole = Part(1, config.expert.hidden, own=range(1))
    narrowing = Linear.by_outputs(weights, [Projection.whole(into, whole)], config.hidden, bias)
    widening = Linear.by_inputs(weights, back, config.hidden, whole, bias)
    if 0 not in weights.rank.holds(channels(config.expert.inner)):
        widening.bias = None  # one rank adds it
    return narrowing, widening


def _read(config: MLPConfig, weights: Weights, own: Span | None = None) -> tuple[Linear, Linear]:
    gate_up, down = config.load(weights, own)
    if len(gate_up.matrices) > 1 or any(each.matrix.order is not None for each in (gate_up, down)):
        raise SetupError(
            f"{weights.prefix}* has its columns in activation order (desc_act), or its gate and up "
            "projections in two formats, which Baton does not load in an expert."
        )
    return gate_up, down
