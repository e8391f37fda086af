"""Whether a model fits its devices, known from its config alone, and which flags would make it."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import psutil
import torch
from msgspec.structs import replace

from baton.engine.devices import choose_dtype
from baton.engine.images import image_memory
from baton.engine.sizing import GIB, DeviceMemory, Footprint, Plan, Sizes, plan_ranks
from baton.errors import SetupError
from baton.loading.source import ModelSource
from baton.loading.speculation import SpeculativeConfig, has_head, read_speculation
from baton.models.adapters import block_bytes
from baton.models.load import load_model
from baton.models.model import Model
from baton.options import EngineOptions, ModelOptions
from baton.parallel.rank import Rank

log = logging.getLogger(__name__)

HIGH_UTILIZATION = 0.95
SHORT_MODEL_LEN = 4096
SIZE_FLAGS = "kv_cache_tokens", "state_slots", "max_num_seqs", "max_num_batched_tokens"

Change = dict[str, Any]  # new values for fields of the options, and for `workers` and `free`
Options = TypeVar("Options", ModelOptions, EngineOptions)


def footprint(model: Model, source: ModelSource) -> Footprint:
    layout, itemsize = model.layout.shard(model.rank), model.dtype.itemsize
    return Footprint(
        weights=model.weight_bytes + model.body.rotation.nbytes,
        page=layout.page_bytes,
        slot=layout.slot_bytes,
        journal=layout.journal_bytes,
        hidden_state=model.hidden * itemsize,
        logits=model.vocab * 4 * model.rank.leads,
        images=image_memory(source, itemsize, source.max_model_len) if model.vision else 0,
        widened=model.widest * itemsize,
        page_tokens=layout.page_tokens,
        max_model_len=source.max_model_len,
        needs_full_length=source.options.max_model_len is not None,
        row_tokens=model.row_tokens,
        adapter=block_bytes(model),
        scratch=model.scratch_bytes,
        gathering=model.embedding.gathering_bytes,
        scan_padding=max(layer.scan_width for layer in model.body.layers) * itemsize,
    )


def idle_memory(total: int, on_gpu: bool, rank: Rank) -> DeviceMemory:
    """Of a device that nothing else uses. On a CPU the worker's other ranks do."""
    shares = rank.shares or (1,) * rank.degree
    part = 1 if on_gpu else max(shares[rank.index] / sum(shares), 1 / rank.degree)
    return DeviceMemory(on_gpu, total, int(total * part))


def memory_before_loading(devices: Sequence[torch.device], leader: Rank) -> list[DeviceMemory]:
    """Only what could never fit is refused then: the system may yet free some memory."""
    if devices[0].type != "cuda":
        return [idle_memory(psutil.virtual_memory().total, False, rank) for rank in leader.all()]
    # To ask another rank's GPU what is free would open a context there.
    totals = (torch.cuda.get_device_properties(device).total_memory for device in devices[1:])
    return [measure_memory(devices[0]), *(DeviceMemory(True, total, total) for total in totals)]


def measure_memory(device: torch.device, degree: int = 1, weights: int = 0) -> DeviceMemory:
    """`weights` is the bytes of those that are loaded already."""
    if device.type != "cuda":
        host = psutil.virtual_memory()
        return DeviceMemory(False, host.total, host.available // degree + weights)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Counted from this process's own use, since others may be loading onto the same GPU.
    reserved = torch.cuda.memory_reserved(device)
    return DeviceMemory(True, total, free + reserved, reserved - weights)


def _changed(options: Options, change: Change) -> Options:
    return replace(
        options, **{key: change[key] for key in options.__struct_fields__ if key in change}
    )


class Fit:
    """One model on the devices of a worker's ranks, which `workers` share evenly."""

    def __init__(
        self,
        source: ModelSource,
        options: EngineOptions,
        memory: DeviceMemory,
        *others: DeviceMemory,
        workers: int = 1,
    ) -> None:
        """Of each rank's device. Any further ranks have one like the last."""
        self._source = source
        self._options = options
        self._memories = memory, *others
        self._on_gpu = memory.on_gpu
        self._workers = workers
        self._footprints: dict[
            tuple[ModelOptions, str, Rank, SpeculativeConfig | None], Footprint
        ] = {}

    def plan(self, **change: Any) -> Plan:
        """For the first rank, and of each set of like ranks for the last, which holds the most."""
        model, options = _changed(self._source.options, change), _changed(self._options, change)
        workers, degree = change.get("workers", self._workers), options.tensor_parallel_size
        memories = [*self._memories, *[self._memories[-1]] * degree][:degree]
        kinds = enumerate(zip(memories, options.shares() or [1] * degree, strict=True))
        ranks = {}
        for index in {0, *{kind: index for index, kind in kinds}.values()}:
            memory = memories[index]
            free = min(change.get("free", memory.free), memory.total) // workers
            needs = self._footprint(model, options, index)
            ranks[index] = needs, dataclasses.replace(memory, free=free)
        share = options.gpu_memory_utilization / workers
        return plan_ranks(ranks, replace(options, gpu_memory_utilization=share))

    def with_defaults(self) -> EngineOptions:
        """On a GPU a checkpoint's draft head is used, unless the pools would be cramped for it."""
        options, source = self._options, self._source
        left_open = options.speculation and not options.speculative_config
        if not (left_open and self._on_gpu and not source.dummy and has_head(source)):
            return options
        change = {"speculative_config": {"method": "mtp"}}
        if (plan := self.plan(**change)).fits and plan.roomy:
            return _changed(options, change)
        log.info("Serving without speculation: the draft head would leave too little memory")
        return options

    def require(self, loaded: Sequence[Footprint] = ()) -> Sizes:
        """Or raise a SetupError that names the flags which would help, and no others."""
        ranks = dict(enumerate(zip(loaded, self._memories, strict=False)))
        plan = plan_ranks(ranks, self._options) if loaded else self.plan()
        if plan.fits:
            return plan.sizes
        if not plan.long_enough:
            raise SetupError(
                f"The page pool holds {plan.sizes.max_model_len} tokens, fewer than "
                f"--max-model-len {self._source.max_model_len}: "
                "lower that, or raise --kv-cache-tokens."
            )
        model, options, rank = self._source.options, self._options, plan.rank
        weights = (loaded[rank] if loaded else self._footprint(model, options, rank)).weights
        total = self._memories[min(rank, len(self._memories) - 1)].total
        who = f"each of {self._workers} workers" if self._workers > 1 else "a worker"
        who = f"rank {rank} of {who}" if options.tensor_parallel_size > 1 else who
        where = "the GPU's" if self._on_gpu else "this machine's"
        raise SetupError(
            f"{self._source.options.model} does not fit: {who} needs {plan.needed / GIB:.1f} GiB, "
            f"of which {weights / GIB:.1f} GiB are weights, and has {plan.allowed / GIB:.1f} GiB "
            f"of {where} {total / GIB:.1f} GiB. {self._advice()}"
        )

    def _advice(self) -> str:
        """Each remedy that is enough alone, or else the fewest that are enough together."""
        remedies = dict(self._remedies())
        helping = [name for name, change in remedies.items() if self._helps(change)]
        for count in range(2, len(remedies) + 1):
            together = (
                " together with ".join(names)
                for names in itertools.combinations(remedies, count)
                if self._helps({k: v for name in names for k, v in remedies[name].items()})
            )
            helping = helping or list(itertools.islice(together, 1))
        degrees = [n for n in (2, 4, 8) if n > self._options.tensor_parallel_size]
        for degree in degrees if self._on_gpu else ():
            if self._helps({"tensor_parallel_size": degree, "rank_shares": None, "workers": 1}):
                helping.append(f"--tensor-parallel-size {degree} on {degree} such GPUs a worker")
                break
        if not helping:
            return "No flag would make it fit: choose a smaller model."
        return f"It would fit with {', or with '.join(helping)}."

    def _remedies(self) -> Iterator[tuple[str, Change]]:
        """From the one that costs the user least."""
        source, options, memories = self._source, self._options, self._memories
        sizes = [round(memory.total / GIB) for memory in memories]
        if len(set(sizes)) > 1:
            shares = ",".join(map(str, sizes))
            yield f"--rank-shares {shares}", {"rank_shares": shares}
        elif options.rank_shares:
            yield "no --rank-shares", {"rank_shares": None}
        if self._workers > 1:
            yield "one worker on the device (--prefill 0 --decode 1)", {"workers": 1}
        for field in SIZE_FLAGS:
            if getattr(options, field):
                yield f"a lower --{field.replace('_', '-')}", {field: 1}
        if source.max_model_len > SHORT_MODEL_LEN:
            yield f"--max-model-len {SHORT_MODEL_LEN}", {"max_model_len": SHORT_MODEL_LEN}
        share = options.gpu_memory_utilization
        if self._on_gpu and any(memory.free < memory.total * share for memory in memories):
            yield "no other process on the GPU", {"free": max(each.total for each in memories)}
        if self._on_gpu and options.gpu_memory_utilization < HIGH_UTILIZATION:
            flag = f"--gpu-memory-utilization {HIGH_UTILIZATION}"
            yield flag, {"gpu_memory_utilization": HIGH_UTILIZATION}
        if options.enable_lora and options.max_loras > 1:
            yield "a lower --max-loras", {"max_loras": 1}
        if options.speculative_config:
            yield "no --speculative-config", {"speculative_config": {}}
        if source.images:
            yield "--language-model-only", {"language_model_only": True}
        if not self._on_gpu and options.dtype in ("auto", "float32"):
            yield "--dtype bfloat16", {"dtype": "bfloat16"}
        yield "--kv-cache-dtype fp8", {"kv_cache_dtype": "fp8"}
        for kind in "fp8", "int4":
            yield f"--quantization {kind}", {"quantization": kind}

    def _helps(self, change: Change) -> bool:
        try:
            plan = self.plan(**change)
        except SetupError:  # the model does not take that flag
            return False
        return plan.needed <= plan.allowed

    def _footprint(self, model: ModelOptions, options: EngineOptions, index: int) -> Footprint:
        rank = Rank(index, options.tensor_parallel_size, options.shares())
        speculation = read_speculation(self._source, options)
        key = model, options.dtype, rank, speculation
        if key not in self._footprints:
            source = dataclasses.replace(
                self._source,
                options=model,
                max_model_len=model.max_model_len or self._source.max_model_len,
                images=None if model.language_model_only else self._source.images,
            )
            device = torch.device("cuda" if self._on_gpu else "cpu")
            dtype = choose_dtype(source, options.dtype, device)
            built = load_model(source, torch.device("meta"), dtype, rank, speculation=speculation)
            self._footprints[key] = footprint(built, source)
        return self._footprints[key]
