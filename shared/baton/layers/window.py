"""DeepSeek-V4's attention: a window of tokens, compressed entries and a sink, under one softmax.

The slot has the window, and the tail of inputs that the compressors' next entries need. The pages
have the entries. So a sequence resumes at any token. Ranks divide the output projection's groups of
heads, and each that has any keeps the whole cache, and runs the compressors and the indexer.
"""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from baton.cache.layout import CacheLayout, CacheTensor
from baton.errors import SetupError
from baton.kernels.batch import Batch
from baton.kernels.interface import Kernels, Norm, Normed
from baton.kernels.latent import SCORES_AT_ONCE
from baton.kernels.windowed import Compressor, Entries, History, WindowMemory, WindowSpec
from baton.layers.layer import Cache, Layer
from baton.layers.linear import Linear, Projection
from baton.layers.norm import NormConfig
from baton.layers.residual import Residual
from baton.loading.config import Config, require
from baton.loading.weights import Weights
from baton.parallel.rank import Part, grouped
from baton.scheduler.step import JOURNAL_STEPS

# Kinds of layer. The other, HCA, attends to all of its entries.
WINDOW_ONLY, CSA = "sliding_attention", "compressed_sparse_attention"
COMPRESSOR, INDEXER = "compressor", "compressor.indexer"


@dataclass(frozen=True)
class WindowConfig:
    hidden: int
    heads: int
    dim: int
    turned: int  # of a head's channels
    query_rank: int
    groups: int  # of heads, each of which the output projection first takes to `output_rank`
    output_rank: int
    window: int
    ratios: dict[str, int]  # tokens to an entry, by kind of layer
    index_heads: int
    index_dim: int
    index_most: int  # entries that the indexer chooses
    eps: float

    @classmethod
    def read(cls, config: Config) -> Self:
        require(config, "attention_bias", False, None)
        require(config, "num_key_value_heads", 1)
        own = cls(
            *(config.hidden_size, config.num_attention_heads, config.head_dim),
            *(config.qk_rope_head_dim, config.q_lora_rank, config.o_groups, config.o_lora_rank),
            *(config.sliding_window, config.compress_rates),
            *(config.index_n_heads, config.index_head_dim, config.index_topk, config.rms_norm_eps),
        )
        if min(own.window, own.index_most, own.groups) < 1 or min(own.ratios.values()) < 2:
            raise SetupError(
                "sliding_window, index_topk and o_groups must be at least 1, and each of "
                "compress_rates at least 2: use the config that came with these weights."
            )
        if own.heads % own.groups:
            raise SetupError(f"{own.heads} heads do not make o_groups={own.groups} equal groups.")
        return own

    def per_group(self, width: int) -> Part:
        return grouped(Part(self.groups, self.output_rank), Part(1))[0].of_width(width)

    def whole(self, width: int) -> Part:
        return grouped(Part(self.groups, self.output_rank), Part(1))[1].of_width(width)


class WindowAttention(Layer):
    def __init__(
        self, config: WindowConfig, kind: str, weights: Weights, norm: Norm, rotation: Tensor
    ) -> None:
        self.norm = norm
        self.config = config
        whole, heads = config.whole, config.heads // config.groups
        widths = {"q_a_proj": config.query_rank, "kv_proj": config.dim}
        inputs = [Projection.whole(name, whole(width)) for name, width in widths.items()]
        queries = [Projection.whole("q_b_proj", config.per_group(heads * config.dim))]
        dims = {} if kind == WINDOW_ONLY else {COMPRESSOR: config.dim}
        dims |= {INDEXER: config.index_dim} if kind == CSA else {}
        compressors, plain = dict[str, Compressor](), dict[str, int]()
        for name, dim in dims.items():
            width = dim * (1 + (kind == CSA))
            bias = weights.tensor(f"{name}.position_bias", config.ratios[kind], width)
            compressors[name] = Compressor(bias, weights.tensor(f"{name}.kv_norm.weight", dim))
            plain |= {f"{name}.kv_proj": width, f"{name}.gate_proj": width}
        self._tail = sum(plain.values())
        if kind == CSA:
            plain[f"{INDEXER}.scorer.weights_proj"] = config.index_heads
            asking = whole(config.index_heads * config.index_dim)
            queries.append(Projection.whole(f"{INDEXER}.q_b_proj", asking))
            self.scratch_bytes = 4 * SCORES_AT_ONCE
        # The published model keeps these in 16 bits too.
        inputs += [replace(Projection.whole(n, whole(w)), unrounded=True) for n, w in plain.items()]

        self.project = Linear.by_outputs(weights, inputs, config.hidden)
        self._query_norm = NormConfig(config.query_rank, config.eps).load(weights, "q_a_norm")
        self._lift = Linear.by_outputs(weights, queries, config.query_rank)
        narrow = config.per_group(config.output_rank)
        shape = narrow.size, heads * config.dim
        self._narrow = weights.matrix("o_a_proj", shape, weights.rank.spans([narrow]))
        self.output = Linear.by_inputs(weights, "o_b_proj", config.hidden, narrow)
        self.linears = [self.project, self._lift, self.output]

        key_norm = weights.tensor("kv_norm.weight", config.dim)
        sinks = weights.share("sinks", [config.per_group(heads)])
        both = compressors.get(COMPRESSOR), compressors.get(INDEXER)
        self.spec = WindowSpec(
            key_norm, sinks, config.eps, rotation, len(rotation), *both, weights.fp8_pages
        )
        self.layout = self._layout(weights.dtype_name)
        # A tail is read once for each entry, so this is an average.
        self.most_read = {"tail": 1 + (kind == CSA)}
        if kind == CSA:
            self.most_read |= dict.fromkeys(("entries", "exponents", "turned"), config.index_most)

    def forward(self, stream: Residual, batch: Batch, cache: Cache, ops: Kernels) -> None:
        config, spec, memory = self.config, self.spec, memory_in(cache)
        q, x, shares = self._project(stream.normed, ops)
        q = self._lift.project(Normed(q, self._query_norm, adapter=stream.normed.adapter), ops)
        q, more = q.tensor_split([len(spec.sinks) * config.dim], dim=1)
        asking = more.unflatten(1, (-1, config.index_dim)) if spec.index_compressor else None
        (keys, asking), chosen = ops.store_window(x, asking, spec, memory, batch), None
        if asking is not None:
            sizes = config.index_most, spec.longest, spec.ratio
            chosen = ops.choose(asking, shares, cache["index_keys"], batch, *sizes)
        found = ops.attend_window(
            q.unflatten(1, (-1, config.dim)), keys, spec, memory, batch, chosen
        )
        del q, more  # with `found`, a step's largest tensors
        self._keep(x, keys, memory, batch, ops)
        stream.add_linear(ops.linear_by_group(found.flatten(1), self._narrow), self.output)

    def store(self, normed: Normed, batch: Batch, cache: Cache, ops: Kernels) -> None:
        """Keep what later tokens need of these, without attending."""
        if not self.idle:
            x, memory = self._project(normed, ops)[1], memory_in(cache)
            self._keep(
                x, ops.store_window(x, None, self.spec, memory, batch)[0], memory, batch, ops
            )

    def settle(self, journals: Tensor, cache: Cache, ops: Kernels) -> None:
        memory = memory_in(cache)
        for history in filter(None, (memory.window, memory.tail)):
            ops.settle_history(history, memory.began, journals)

    def weight_bytes(self) -> int:
        return super().weight_bytes() + self._narrow.nbytes

    def _project(self, normed: Normed, ops: Kernels) -> tuple[Tensor, ...]:
        """The queries' latent, the input that `WindowSpec` describes, and index heads' weights."""
        rank = self.config.query_rank
        ends = [rank, rank + self.config.dim + self._tail]
        return self.project.project(normed, ops).tensor_split(ends, dim=1)

    def _keep(
        self, x: Tensor, keys: Tensor, memory: WindowMemory, batch: Batch, ops: Kernels
    ) -> None:
        """It comes last, since a chunk may write the slot that it reads."""
        if batch.shape.chunks:
            ops.keep_history(keys, memory.window.ring, batch)
            if memory.tail:
                ops.keep_history(x[:, self.config.dim :], memory.tail.ring, batch)

    def _layout(self, dtype: str) -> CacheLayout:
        config, spec, fp8 = self.config, self.spec, "float8_e4m3fn"
        rings, paged = {"window": (config.window, config.dim)}, {}

        def copied(name: str, dtype: str, *shape: int, ratio: int = 1) -> CacheTensor:
            return CacheTensor(name, dtype, 1, shape, ratio, (config.whole(shape[0]),))

        if spec.compressor:
            rings["tail"] = spec.ratio * spec.compressor.groups, self._tail
            paged["entries"] = dtype, config.dim
        if spec.fp8 and config.dim % config.turned:
            raise SetupError("With --kv-cache-dtype fp8, qk_rope_head_dim must divide head_dim.")
        if spec.compressor and spec.fp8:
            paged["entries"] = fp8, config.dim - config.turned
            paged["exponents"] = "uint8", config.dim // config.turned
            paged["turned"] = dtype, config.turned
        if spec.index_compressor:
            paged["index_keys"] = fp8 if spec.fp8 else dtype, config.index_dim
        journal = [copied(f"new_{n}", dtype, JOURNAL_STEPS, w) for n, (_, w) in rings.items()]
        return CacheLayout(
            tuple(copied(name, *each, ratio=spec.ratio) for name, each in paged.items()),
            tuple(copied(name, dtype, *shape) for name, shape in rings.items()),
            (*journal, copied("began", "int32", 1)),
        )


def memory_in(cache: Cache) -> WindowMemory:
    window, tail, entries = History(cache["window"], cache["new_window"]), None, None
    if "tail" in cache:
        tail = History(cache["tail"], cache["new_tail"])
        entries = Entries(cache["entries"], cache.get("exponents"), cache.get("turned"))
    return WindowMemory(window, cache["began"], tail, entries, cache.get("index_keys"))
