"""What a checkpoint's config says about its quantization. Any other scheme is refused by name.

The lists of modules that a scheme leaves out are often incomplete, so a stored matrix is known by
its own tensors. The lists serve only where there are none: for sizing, and for random weights.
"""

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from baton.errors import SetupError

Fields = dict[str, Any]
WHOLE = 1 << 30  # a block's side that spans the matrix
_PREFIXES = "", "model.", "model.language_model.", "language_model.model.", "backbone."
_SUPPORTED = (
    "FP8 (Qwen's, DeepSeek's, compressed-tensors, ModelOpt) and 4-bit (compressed-tensors, GPTQ, "
    "AWQ, DeepSeek-V4's experts)"
)


class Format(NamedTuple):
    bits: int  # 8 is FP8
    rows: int  # of a block that shares a scale
    columns: int
    floats: bool = False  # of 4 bits, in place of integers


MXFP4 = Format(4, 1, 32, floats=True)
Rule = tuple[re.Pattern[str], Format | None]  # for the modules whose names begin so


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: tuple[Rule, ...]  # the first that matches counts
    fixed_zero: int | None = None  # GPTQ's, in place of the stored ones
    zero_offset: int = 0  # what GPTQ's stored zeros are short by
    foreign_kv: str | None = None  # what its scales for keys and values are for, if not FP8

    @property
    def formats(self) -> set[Format]:
        return {form for _, form in self.rules if form}

    @property
    def block(self) -> int:
        """A cut at a multiple of this leaves every block whole, and every packed run of columns."""
        sides = [side for form in self.formats for side in form[1:3] if side < WHOLE]
        return math.lcm(128, *sides) if self.formats else 1

    def format_of(self, module: str) -> Format | None:
        for pattern, form in self.rules:
            if any(pattern.match(prefix + module) for prefix in _PREFIXES):
                return form
        return None


_ALL = re.compile("")
ON_LOAD = {
    "fp8": Scheme("fp8", ((_ALL, Format(8, 1, WHOLE)),)),
    "int4": Scheme("int4", ((_ALL, Format(4, 1, 128)),)),
}


class _Unsupported(Exception):
    """Its argument completes "quantized with"."""


def read_scheme(model: str, configs: Sequence[Fields], modelopt: Fields) -> Scheme | None:
    """`modelopt` is hf_quant_config.json, which may be the only file that says so."""
    declared = [
        config.get("quantization_config") or config.get("quantization") for config in configs
    ]
    fields = next(filter(None, declared), None)
    if not fields and not modelopt:
        return None
    try:
        if modelopt:
            fields = modelopt.get("quantization", modelopt) | {"quant_method": "modelopt"}
        assert fields
        method = str(fields.get("quant_method", "an unnamed method")).lower()
        if method not in _READERS:
            raise _Unsupported(method)
        scheme = _READERS[method](fields)
        rules = _expert_rules(method, configs[0] | fields) + scheme.rules
        return replace(scheme, rules=rules, foreign_kv=_foreign_kv(fields))
    except _Unsupported as error:
        raise SetupError(
            f"{model} is quantized with {error}, which Baton does not load. It loads {_SUPPORTED}, "
            "and quantizes a 16-bit checkpoint with --quantization fp8 or int4."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise SetupError(f"Cannot read the quantization settings of {model}: {error!r}.") from None


def scheme_on_load(model: str, stored: Scheme | None, flag: str | None) -> Scheme | None:
    """As in vLLM, the flag may repeat what the checkpoint is already."""
    if not flag or not stored or not stored.formats:
        return ON_LOAD[flag] if flag else None
    bits = {form.bits for form in stored.formats - {MXFP4}}
    if bits != {form.bits for form in ON_LOAD[flag].formats}:
        raise SetupError(
            f"{model} is already quantized with {stored.method}: drop --quantization {flag}, "
            "or give it the 16-bit checkpoint."
        )
    return None


def check_pages(model: str, stored: Scheme | None, flag: str) -> None:
    """Scales for another format would be taken as FP8's, and spoil the keys without an error."""
    if flag != "auto" and stored and stored.foreign_kv:
        raise SetupError(
            f"{model} has its KV cache's scales for {stored.foreign_kv}, not for FP8: "
            f"drop --kv-cache-dtype {flag}."
        )


def _expert_rules(method: str, fields: Fields) -> tuple[Rule, ...]:
    """DeepSeek-V4 declares FP8, and in a key of its own that its routed experts are MXFP4."""
    _expect(method, fields, expert_dtype=(None, "fp8", "fp4"))
    fp4 = method == "fp8" and fields.get("expert_dtype") == "fp4"
    return ((re.compile(_module("mlp.experts")), MXFP4),) if fp4 else ()


def _foreign_kv(fields: Fields) -> str | None:
    declared = fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo") or "none"
    if isinstance(declared, dict):  # with compressed-tensors' defaults
        declared = f"{declared.get('type', 'int')}{declared.get('num_bits', 8)}"
    return None if str(declared).lower() in ("none", "fp8", "float8") else str(declared)


def _expect(method: str, fields: Fields, **allowed: tuple[Any, ...]) -> None:
    """A missing field has the first of its allowed values."""
    for name, values in allowed.items():
        value = fields.get(name, values[0])
        if (value.lower() if isinstance(value, str) else value) not in values:
            shown = repr(value) if isinstance(values[0], int) else value  # "4" is not 4
            raise _Unsupported(f"{method} with {name}={shown}")


def _rules(ignored: Iterable[str], form: Format | None) -> tuple[Rule, ...]:
    return *((re.compile(pattern), None) for pattern in ignored), (_ALL, form)


def _module(name: str) -> str:
    """The module and all inside it. So `mlp.gate` is not `mlp.gate_up_proj`."""
    return (
        name.removeprefix("re:") if name.startswith("re:") else rf"(.*\.)?{re.escape(name)}(\.|$)"
    )


def _groups_of(size: int | None) -> Format:
    return Format(4, 1, size if size and size > 0 else WHOLE)


def _fp8(fields: Fields) -> Scheme:
    _expect("fp8", fields, fmt=("e4m3",))
    rows, columns = fields.get("weight_block_size") or (WHOLE, WHOLE)
    ignored = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or []
    return Scheme("fp8", _rules(map(_module, ignored), Format(8, int(rows), int(columns))))


def _gptq(fields: Fields) -> Scheme:
    layout = fields.get("checkpoint_format") or fields.get("format") or "gptq"
    _expect("gptq", fields | {"format": layout}, bits=(4,), format=("gptq", "gptq_v2"))
    _expect("gptq", fields, is_marlin_format=(False,), pack_dtype=("int32",))
    symmetric, dynamic = fields.get("sym", True), fields.get("dynamic") or {}
    for overrides in dynamic.values():
        _expect("gptq", overrides or {}, bits=(4,), sym=(symmetric,))
    ignored = [pattern[2:] for pattern in dynamic if pattern.startswith("-:")]
    ignored += map(_module, fields.get("modules_to_not_convert") or [])
    rules = _rules(ignored, _groups_of(fields.get("group_size")))
    # Qwen's symmetric checkpoints store 8 where GPTQ's convention stores 7, and do not say so.
    return Scheme("gptq", rules, 8 if symmetric else None, int(layout.lower() == "gptq"))


def _awq(fields: Fields) -> Scheme:
    _expect("awq", fields, bits=(4,), version=("gemm",), format=("gemm",), zero_point=(True,))
    ignored = [f".*{re.escape(part)}" for part in fields.get("modules_to_not_convert") or []]
    return Scheme("awq", _rules(ignored, _groups_of(fields.get("group_size", 128))))


def _modelopt(fields: Fields) -> Scheme:
    algorithms = (None, "fp8", "fp8_per_channel_per_token")
    _expect("modelopt", fields, quant_algo=algorithms)
    globs = fields.get("exclude_modules") or fields.get("ignore") or []
    form = Format(8, 1, WHOLE) if fields.get("quant_algo") else None
    return Scheme("modelopt", _rules(map(fnmatch.translate, globs), form))


def _compressed_tensors(fields: Fields) -> Scheme:
    method = "compressed-tensors"
    if fields.get("transform_config"):
        raise _Unsupported(f"{method} with transforms")
    _expect(f"{method} sparsity", fields.get("sparsity_config") or {}, format=("dense",))
    rules = list(_rules(map(_module, fields.get("ignore") or []), None)[:-1])
    for group in (fields.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        packing = {"format": group.get("format") or fields.get("format")}
        if weights.get("type") == "float":
            _expect(method, packing, format=("float-quantized", "naive-quantized"))
            _expect(method, weights, num_bits=(8,), symmetric=(True,))
            rows, columns = weights.get("block_structure") or (
                1,
                weights.get("group_size") or WHOLE,
            )
            form = Format(8, int(rows), int(columns) if columns > 0 else WHOLE)
        else:
            _expect(method, packing, format=("pack-quantized",))
            _expect(method, weights, num_bits=(4,), strategy=("group", "channel"))
            form = _groups_of(weights.get("group_size"))
        for target in group["targets"]:
            # A target that is no module's name is a class's, such as Linear, and so comes last.
            rules.append((_ALL if target[0].isupper() else re.compile(_module(target)), form))
    return Scheme(method, tuple(sorted(rules, key=lambda rule: rule[0] is _ALL)))


_READERS: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
