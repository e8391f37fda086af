"""Reads a LoRA adapter as PEFT saves it, and refuses one that is more than W + scale * B A."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import safetensors.torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from baton.errors import SetupError
from baton.loading.source import download, is_folder, read_json
from baton.loading.tensors import short_name

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

# These record where an adapter came from, how it was trained, or which tensors its file has.
_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "lora_dropout", "runtime_config", "merge_weights"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "modules_to_save", "ensure_weight_tying", "bias", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "velora_config", "eva_config"),
    *("loftq_config", "corda_config", "lora_ga_config"),  # `init_lora_weights` says if they count
}
# The others, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_STARTS = {True, False, None, "gaussian", "eva", "orthogonal", "mica"}
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.default)?\.weight")

_Rank = Annotated[int, msgspec.Meta(ge=1)]


class _Config(msgspec.Struct):
    r: _Rank
    lora_alpha: float
    use_rslora: bool | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str | None = True


class Factors(NamedTuple):
    module: str  # as the file names it
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class StoredAdapter:
    factors: dict[str, Factors]  # by `module_key`
    digest: str  # of what it computes, wherever its files are and however they were written


def module_key(module: str) -> str:
    """The same for the names that Kimi Linear's modules have in its files and in `transformers`."""
    return short_name(module).replace(".forget_gate.", ".").replace(".block_sparse_moe.", ".mlp.")


def find_adapter(path: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder of a path or a Hub id, and for the latter its commit."""
    if Path(path).expanduser().is_file():
        raise SetupError(f"{path} is a file: give the folder that holds {CONFIG}.")
    if is_folder(path):
        return Path(path).expanduser().resolve(), None
    folder = download(path, revision, [CONFIG, WEIGHTS])
    return folder, folder.name


def read_adapter(folder: Path, most_bytes: float = math.inf) -> StoredAdapter:
    config, sides = _read_config(folder), dict[str, dict[str, Tensor]]()
    for name, tensor in sorted(_read_tensors(folder, most_bytes).items()):
        if not (match := _FACTOR.fullmatch(name)):
            raise SetupError(
                f"It has the tensor {name}, and Baton applies only lora_A and lora_B of "
                "projections: merge it into its model."
            )
        module = match["module"].removeprefix("base_model.model.")
        sides.setdefault(module, {})[match["side"]] = tensor
    if not sides:
        raise SetupError(f"Its {WEIGHTS} has no tensors: save it again.")

    factors: dict[str, Factors] = {}
    for module, pair in sides.items():
        if any(each.numel() and not each.float().any() for each in pair.values()):
            continue  # it adds nothing, as in a vision tower after training on text
        found = _factors(module, pair, config)
        if factors.setdefault(module_key(module), found) is not found:
            raise SetupError(f"It adapts {module} twice: save it again, as one adapter.")
    digest = xxhash.xxh3_128()
    for name, (_, a, b, scale) in sorted(factors.items()):
        digest.update(f"{name} {list(a.shape)} {list(b.shape)} {scale!r}".encode())
        for tensor in a, b:
            digest.update(tensor.float().numpy().data)
    return StoredAdapter(factors, digest.hexdigest())


def _read_config(folder: Path) -> _Config:
    if not (fields := read_json(folder / CONFIG)):
        raise SetupError(f"{folder} has no {CONFIG}: give a folder that PEFT saved.")
    if (kind := fields.get("peft_type") or "LORA") != "LORA":
        raise SetupError(f"Its peft_type is {kind}, and Baton serves only LORA.")
    for key in sorted(fields.keys() - _WITHOUT_EFFECT - set(_Config.__struct_fields__)):
        if fields[key]:
            raise SetupError(
                f"Its {CONFIG} sets {key}, which Baton does not apply: merge it into its model."
            )
    try:
        config = msgspec.convert(fields, _Config, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"Cannot read {folder / CONFIG}: {error}.") from None
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise SetupError(
            f"It began with init_lora_weights={config.init_lora_weights}, which changes the base "
            "weights: save it with PEFT's path_initial_model_for_weight_conversion, or merge it."
        )
    return config


def _read_tensors(folder: Path, most_bytes: float) -> dict[str, Tensor]:
    """Into memory, since a training run may write over the file at any time."""
    path = folder / WEIGHTS
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise SetupError(
                f"{path} has {size / 2**30:.1f} GiB, too much for this model and --max-lora-rank: "
                "raise that, or merge it into its model if it holds whole matrices."
            )
        return safetensors.torch.load(path.read_bytes())
    except FileNotFoundError:
        raise SetupError(f"{folder} has no {WEIGHTS}: Baton needs safetensors weights.") from None
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot read {path} ({error}): copy it again.") from None


def _factors(module: str, pair: dict[str, Tensor], config: _Config) -> Factors:
    if len(pair) < 2:
        raise SetupError(f"It has only lora_{next(iter(pair))} of {module}: save it again.")
    if "experts" in module.split("."):
        raise SetupError(
            f"It adapts the routed experts, in {module}, which Baton does not: merge it into its "
            "model, or train it without them."
        )
    a, b = pair["A"], pair["B"]
    rank = _for_module(module, config.rank_pattern, config.r)
    if (a.ndim, b.ndim) != (2, 2) or (len(a), b.shape[1]) != (rank, rank):
        raise SetupError(
            f"Its {module} has the shapes {list(a.shape)} and {list(b.shape)}, which are not those "
            f"of a projection's LoRA of rank {rank}, as {CONFIG} has it."
        )
    if not all(each.is_floating_point() and each.itemsize > 1 for each in (a, b)):
        raise SetupError(f"Its {module} is quantized: save it in 16 or 32 bits.")
    alpha = _for_module(module, config.alpha_pattern, config.lora_alpha)
    return Factors(module, a, b, alpha / (math.sqrt(rank) if config.use_rslora else rank))


def _for_module(module: str, patterns: dict[str, Any] | None, default: Any) -> Any:
    """As in PEFT: the first regular expression that matches whole parts at the end of its name."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise SetupError(f"Its {CONFIG} has the pattern {pattern!r}: {error}.") from None
    return default
