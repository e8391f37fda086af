"""The tensors in a checkpoint's safetensors files, and which of them have been read."""

import logging
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError

log = logging.getLogger(__name__)

FLOATS = ("BF16", "F16", "F32", "F64")
# What the model's classes, and training tools, put in front of a tensor's name, in any order.
_PREFIXES = {"model", "language_model", "base_model", "module"}
# What torch.compile, FSDP, activation checkpointing and PEFT put anywhere in it.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}
_DERIVED = (".inv_freq", ".position_ids")  # saved by old versions, and ignored by `transformers`


def short_name(name: str) -> str:
    """Such as `layers.0.mlp.up_proj.weight`, `lm_head.weight` or `visual.pos_embed.weight`."""
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    return ".".join(dropwhile(_PREFIXES.__contains__, parts))


class StoredTensors:
    """Tensors go by their short names. Errors give the names that the files have."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._found: dict[str, tuple[Any, str]] = {}
        self._read: set[str] = set()
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise SetupError(f"Cannot read {path} ({error}): download it again.") from error
            for stored in file.keys():  # noqa: SIM118
                if (name := short_name(stored)) in self._found:
                    raise SetupError(
                        f"The checkpoint has two tensors for one place, {self._found[name][1]} "
                        f"and {stored} of {path.name}: save it again, to an empty folder."
                    )
                self._found[name] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def read(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...], index: tuple[Any, ...]
    ) -> Tensor:
        """Only the part that `index` selects. It may be a view of the file."""
        if name not in self._found:
            raise SetupError(f"The checkpoint has no tensor {name}: check that it is complete.")
        file, stored = self._found[name]
        whole = file.get_slice(stored)
        if whole.get_dtype() not in dtypes:
            raise SetupError(
                f"{stored} is stored as {whole.get_dtype()}, which Baton does not understand "
                "there: use the unquantized checkpoint."
            )
        if whole.get_shape() != list(shape):
            raise SetupError(
                f"{stored} has shape {whole.get_shape()} where config.json implies {list(shape)}: "
                "use the config that came with these weights."
            )
        self._read.add(name)
        part: Tensor = whole[index]
        return part

    def check_all_read(self) -> None:
        """A part of the model is used whole or not at all, as a draft head or a value head is."""
        used = {_root(name) for name in self._read}
        used |= {"lm_head"} if "embed_tokens" in used else set()
        unread = [name for name in self._found.keys() - self._read if not name.endswith(_DERIVED)]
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
