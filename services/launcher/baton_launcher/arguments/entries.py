"""Reads --models. An entry is MODEL, NAME=MODEL, or a JSON object of one model's own flags."""

import json
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from baton.errors import SetupError
from baton_launcher.arguments.rewrite import Commands, Line
from baton_launcher.arguments.words import Vocabulary

log = logging.getLogger(__name__)

Options = TypeVar("Options", bound=Struct)


@dataclass(frozen=True)
class Entry:
    fields: dict[str, Any]  # of the command's options, with `model` among them

    def over(self, defaults: Options) -> Options:
        own = {name: self.fields[name] for name in self.fields.keys() & defaults.__struct_fields__}
        try:
            return type(defaults)(**asdict(defaults) | own)
        except ValueError as error:  # of its __post_init__
            raise SetupError(f"--models {self.fields['model']}: {error}") from None


def read_entries(
    texts: Sequence[str], command: str, commands: Commands, own_fields: Collection[str]
) -> list[Entry]:
    """`own_fields` are those that one model may have for itself."""
    entries = []
    for number, flags in enumerate((each for text in texts for each in _objects(text)), 1):
        model = flags.pop("model", None)
        if not model or not isinstance(model, str):
            raise SetupError(f'--models: entry {number} needs a "model".')
        try:
            fields = _fields(flags, command, commands, own_fields)
        except SetupError as error:
            raise SetupError(f"--models {model}: {error}") from None
        entries.append(Entry(fields | {"model": model}))
    if not entries:
        raise SetupError("--models is empty.")
    return entries


def _objects(text: str) -> Iterator[dict[str, Any]]:
    if text.lstrip().startswith(("{", "[")):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"--models {text[:200]}: It is not valid JSON ({error}).") from None
        for item in value if isinstance(value, list) else [value]:
            yield from [item] if isinstance(item, dict) else _objects(_word(item))
    elif "=" in text and not Path(text).is_dir():  # trainers save to folders such as step=100
        name, _, model = text.partition("=")
        yield {"model": model, "served-model-name": name or None}
    else:
        yield {"model": text}


def _fields(
    flags: dict[str, Any], command: str, commands: Commands, own_fields: Collection[str]
) -> dict[str, Any]:
    """They are read as a command line is, so every spelling of a flag works here too."""
    vocabulary = Vocabulary(commands[command])
    given = []
    for key, value in flags.items():
        flag = vocabulary.read("--served-model-name" if key == "name" else f"--{key.lstrip('-')}")
        items = value if isinstance(value, list) else [value]
        flag.words = [_word(item) for item in items if item is not None]
        given += [flag] if flag.words else []
    line = Line(command, commands, vocabulary)
    line.take(given)
    line.check()
    fields = {}
    shared = [flag.name for flag in given if flag.name in ("--config", "--hf-token")]
    for name, words in line.own.items():
        own = vocabulary.own[name]
        fields[own.field.name] = own.convert(words if own.is_list else words[0])
        shared += [] if own.field.name in own_fields else [name]
    if shared:
        raise SetupError(f"{shared[0]} is the same for all models: give it outside --models.")
    for note in line.notes:
        log.info("%s", note)
    return fields


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
