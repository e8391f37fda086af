"""A worker's settings. Each field is also a command-line flag, with its description as the help."""

from typing import Annotated, Any, Literal

from msgspec import DecodeError, Meta, Struct, field, json

LEAST_SHARE, MOST_SHARE = 0.001, 1_000_000


class ModelOptions(Struct, frozen=True, kw_only=True):
    """Which weights to serve. The router and every worker of a fleet get the same ones."""

    model: Annotated[str, Meta(description="A Hugging Face Hub id, or a folder.")]
    revision: Annotated[str | None, Meta(description="A branch, tag or commit on the Hub.")] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        Meta(description="`dummy` makes random weights, for timing."),
    ] = "auto"
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="Most tokens in a prompt and its reply. Default: the model's own limit."),
    ] = None
    hf_overrides: Annotated[
        dict[str, Any], Meta(description="Changes to the model's config.json, such as YaRN.")
    ] = field(default_factory=dict)
    language_model_only: Annotated[
        bool, Meta(description="Load no vision tower, and refuse images.")
    ] = False
    quantization: Annotated[
        Literal["fp8", "int4"] | None,
        Meta(description="Quantize 16-bit weights as they load. A quantized model needs no flag."),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"],
        Meta(description="Of the KV pages. `fp8` halves them, and `auto` is --dtype."),
    ] = "auto"

    def __hash__(self) -> int:
        return hash(json.encode(self, order="sorted"))  # a dict has no hash of its own


class EngineOptions(Struct, frozen=True, kw_only=True):
    """How one worker uses its devices."""

    device: Annotated[str, Meta(description="`auto`, `cpu`, `cuda` or `cuda:N`.")] = "auto"
    tensor_parallel_size: Annotated[
        int,
        Meta(
            ge=1, le=64, description="GPUs, or CPU processes, that a worker splits the model over."
        ),
    ] = 1
    rank_shares: Annotated[
        str | None,
        Meta(description="How much of the model each of those takes, as in 2,1,1. Default: equal."),
    ] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Meta(description="Of weights and pages. `auto`: float32 on a CPU, the model's on a GPU."),
    ] = "auto"
    max_num_seqs: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Most sequences running at once. Default: 256, or fewer on a small GPU."),
    ] = None
    max_num_batched_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(
            description="Most prompt tokens in a step. Default: 8192, or fewer on a small GPU, "
            "and 512 on a CPU."
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1, description="The share of each GPU's memory that Baton may take.")
    ] = 0.9
    kv_cache_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Size of the page pool, in tokens. Default: from free memory."),
    ] = None
    state_slots: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Slots for running sequences and checkpoints. Default: from free memory."),
    ] = None
    enable_prefix_caching: Annotated[
        bool, Meta(description="Keep prefixes for later requests to resume from.")
    ] = True
    speculative_config: Annotated[
        dict[str, Any],
        Meta(
            description='How to draft: {"method": "mtp" or "ngram", "num_speculative_tokens": 3}.'
        ),
    ] = field(default_factory=dict)
    speculation: Annotated[
        bool, Meta(description="On a GPU, draft with the checkpoint's MTP head, if it has one.")
    ] = True
    enforce_eager: Annotated[bool, Meta(description="Capture no CUDA graphs.")] = False
    enable_lora: Annotated[bool, Meta(description="Keep room for LoRA adapters.")] = False
    lora_modules: Annotated[
        tuple[str, ...], Meta(description="An adapter, as NAME=PATH: a PEFT folder or a Hub id.")
    ] = ()
    max_loras: Annotated[
        int, Meta(ge=1, le=256, description="Most adapters on the device, and so in one step.")
    ] = 8
    max_lora_rank: Annotated[
        int, Meta(ge=1, le=512, description="The highest rank that an adapter may have.")
    ] = 16

    def __post_init__(self) -> None:
        if self.adapters() and not self.enable_lora:
            raise ValueError("--lora-modules needs --enable-lora.")
        self.shares()

    def shares(self) -> tuple[float, ...]:
        """One for each rank, or none if they are equal."""
        if self.rank_shares is None:
            return ()
        try:
            shares = tuple(map(float, self.rank_shares.split(",")))
        except ValueError:
            shares = ()
        if not shares or not all(LEAST_SHARE <= share <= MOST_SHARE for share in shares):
            raise ValueError(
                f"--rank-shares {self.rank_shares}: give numbers from {LEAST_SHARE} to "
                f"{MOST_SHARE} with commas between them, such as 2,1,1."
            )
        if len(shares) != self.tensor_parallel_size:
            raise ValueError(
                f"--rank-shares {self.rank_shares} needs one share for each rank, and "
                f"--tensor-parallel-size is {self.tensor_parallel_size}: change either."
            )
        return shares

    def adapters(self) -> dict[str, str]:
        """The path of each name in `lora_modules`."""
        paths: dict[str, str] = {}
        for module in self.lora_modules:
            try:
                name, _, path = module.partition("=")
                if module.lstrip().startswith("{"):
                    entry = json.decode(module, type=_LoraModule)
                    name, path = entry.name, entry.path
            except DecodeError:
                name = ""
            if not (name and path):
                raise ValueError(f"--lora-modules {module}: give NAME=PATH.")
            if paths.setdefault(name, path) != path:
                raise ValueError(f"--lora-modules gives two paths for {name}: rename one.")
        return paths


class _LoraModule(Struct):
    """vLLM's other way to write one."""

    name: str
    path: str


class WorkerOptions(Struct, frozen=True, kw_only=True):
    """How one worker meets the rest of the fleet."""

    host: Annotated[str, Meta(description="The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        int, Meta(ge=0, le=65535, description="The port for routers and peers. 0 picks a free one.")
    ] = 0
    advertise_host: Annotated[
        str | None, Meta(description="The address that others reach it at. Default: --host.")
    ] = None
    http_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None,
        Meta(description="Serve /health, /ready and /metrics on this port."),
    ] = None
    redis: Annotated[str | None, Meta(description="The URL of the fleet's Redis.")] = None
    fleet_token: Annotated[
        str, Meta(description="The secret that routers and peers must show to give commands.")
    ] = ""
    served_model_name: Annotated[
        tuple[str, ...],
        Meta(description="Which of a router's models it serves. Default: found from MODEL."),
    ] = ()
    serve_old_routers: Annotated[
        bool,
        Meta(description="With --served-model-name: also serve routers too old to check the name."),
    ] = False
    drain_timeout: Annotated[
        float, Meta(ge=0, description="Seconds that a draining worker may take to empty itself.")
    ] = 60.0
    stall_timeout: Annotated[
        float, Meta(gt=0, description="Seconds that one step may take before /health fails.")
    ] = 60.0
    require_rdma: Annotated[
        bool, Meta(description="Do not serve without an RDMA transport for handoffs.")
    ] = False
    nixl_backend: Annotated[
        Literal["UCX", "LIBFABRIC"],
        Meta(description="What carries handoffs, the same on every worker. LIBFABRIC is for EFA."),
    ] = "UCX"
    numa_bind: Annotated[
        bool, Meta(description="Run on the GPU's NUMA node, unless the CPUs are limited already.")
    ] = True
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)] | None,
        Meta(
            description="GiB of host memory for each worker's prefix cache, or 0 for none. "
            "Default: a share of what is free on a GPU or with --disk-cache-dir, else none."
        ),
    ] = None
    disk_cache_dir: Annotated[
        str | None,
        Meta(description="Keep prefixes in this folder too, where they outlast restarts."),
    ] = None
    disk_cache_size: Annotated[
        float,
        Meta(gt=0, le=2**30, description="GiB in that folder, for all workers that share it."),
    ] = 100.0

    def __post_init__(self) -> None:
        if self.disk_cache_dir and self.kv_offloading_size == 0:
            raise ValueError(
                "--disk-cache-dir works through host memory: raise --kv-offloading-size above 0."
            )

    @property
    def offloads(self) -> bool:
        return bool(self.kv_offloading_size or self.disk_cache_dir)
