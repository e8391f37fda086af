"""The tensors in a checkpoint's safetensors files, and which of them have been read."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.loading.deepseek_names import are_deepseek_v4s, as_in_transformers
from baton.parallel.rank import Span

log = logging.getLogger(__name__)

FLOATS = ("BF16", "F16", "F32", "F64")
# What the model's classes, and training tools, put in front of a tensor's name, in any order.
_PREFIXES = {"model", "language_model", "base_model", "module", "backbone"}
_OTHER_ROOTS = {"embeddings": "embed_tokens"}  # Nemotron's
# What torch.compile, FSDP, activation checkpointing and PEFT put anywhere in it.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}
# Saved by old versions, and ignored by `transformers` too.
UNNEEDED: tuple[str, ...] = ".inv_freq", ".position_ids", ".weight_shape"
# These say how to round activations, which Baton leaves exact or scales by their own size.
UNNEEDED += ".input_scale", ".activation_scale", ".output_scale", ".q_scale", ".prob_scale"
UNNEEDED += ".k_scale", ".v_scale", ".kv_scale"  # unless the pages are FP8


def short_name(name: str) -> str:
    """Such as `layers.0.mlp.up_proj.weight`, `lm_head.weight` or `visual.pos_embed.weight`."""
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    root, dot, rest = ".".join(dropwhile(_PREFIXES.__contains__, parts)).partition(".")
    return _OTHER_ROOTS.get(root, root) + dot + rest


class StoredTensors:
    """Tensors go by their short names. Errors give the names that the files have."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._found: dict[str, tuple[Any, str]] = {}
        self._read: set[str] = set()
        everything = []
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"Cannot read {path} ({error}): download it again.") from error
            everything += [(short_name(each), each, file, path) for each in file.keys()]  # noqa: SIM118
        renamed = are_deepseek_v4s(short for short, *_ in everything)
        for short, stored, file, path in everything:
            if (name := as_in_transformers(short) if renamed else short) in self._found:
                raise SetupError(
                    f"The checkpoint has two tensors for one place, {self._found[name][1]} "
                    f"and {stored} of {path.name}: save it again, to an empty folder."
                )
            self._found[name] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def full_name(self, name: str) -> str:
        return self._found[name][1]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._slice(name).get_shape())

    def dtype(self, name: str) -> str:
        return str(self._slice(name).get_dtype())

    def peek(self, name: str) -> Tensor:
        """All of it, which does not count as read."""
        whole: Tensor = self._slice(name)[...]
        return whole

    def discard(self, name: str) -> None:
        self._read.add(name)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        dtypes: tuple[str, ...],
        spans: Sequence[Span],
        stacked: tuple[int, int] | None = None,
    ) -> Tensor:
        """Only those spans of its first axes. It may be a view of the file.

        With `stacked`, (index, count), the tensor is one of a stack of that shape.
        """
        whole, stored = self._slice(name), self.full_name(name)
        nth, expected = (stacked[:1], [stacked[1], *shape]) if stacked else ((), list(shape))
        if whole.get_dtype() not in dtypes:
            raise SetupError(
                f"{stored} is stored as {whole.get_dtype()}, which Baton does not understand "
                "there: use the unquantized checkpoint."
            )
        if whole.get_shape() != expected:
            raise SetupError(
                f"{stored} has shape {whole.get_shape()} where config.json implies {expected}: "
                "use the config that came with these weights."
            )
        self._read.add(name)
        part: Tensor = whole[(*nth, *(slice(span.start, span.stop) for span in spans), ...)]
        return part

    def _slice(self, name: str) -> Any:
        if name not in self._found:
            raise SetupError(f"The checkpoint has no tensor {name}: check that it is complete.")
        file, stored = self._found[name]
        return file.get_slice(stored)

    def check_all_read(self) -> None:
        """A part of the model is used whole or not at all, as a draft head or a value head is."""
        used = {_root(name) for name in self._read}
        used |= {"lm_head"} if "embed_tokens" in used else set()
        unread = [name for name in self._found.keys() - self._read if not name.endswith(UNNEEDED)]
        if missed := sorted(self._found[name][1] for name in unread if _root(name) in used):
            more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
            raise SetupError(
                f"The checkpoint has the tensor {missed[0]}{more}, which the model in config.json "
                "does not use, so its replies would be wrong: use the config that came with these "
                "weights, and merge any adapter."
            )
        if unread and "lm_head" in used:
            log.info("Not loaded: %s", ", ".join(sorted({_root(name) for name in unread})))


def _root(name: str) -> str:
    return name.partition(".")[0]
