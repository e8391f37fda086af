"""Scenario files: a workload's flags, saved as TOML."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from baton.errors import SetupError
from baton_loadtest.files import check_version, find, read_text
from baton_loadtest.lengths import Lengths
from baton_loadtest.options import WorkloadOptions
from baton_loadtest.slo import Slo
from baton_loadtest.table import plain

VERSION = 1
SHIPPED = Path(__file__).parent / "scenarios"
_KEYS = {
    plain(name): name
    for name in ("version", *WorkloadOptions.__struct_fields__)
    if name != "scenario"
}
_LENGTHS = ("input_tokens", "output_tokens", "turns")
# A flag from one of these groups sets aside all that the file has of it.
_RIVALS = (("request_rate", "concurrency"), ("trace", "prompts"))


def with_scenario(flags: WorkloadOptions) -> WorkloadOptions:
    """The flags, and for each that was not given, the value in their scenario."""
    if flags.scenario is None:
        return flags
    given = msgspec.to_builtins(flags)
    saved = _read(find(flags.scenario, SHIPPED, ".toml"))
    for rivals in _RIVALS:
        if given.keys() & rivals:
            saved = {key: value for key, value in saved.items() if key not in rivals}
    if "concurrency" in given:
        saved.pop("burstiness", None)
    return msgspec.convert(saved | given, WorkloadOptions, strict=False)


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f'{path} is not TOML, with lines like key = "value": {error}.') from None
    check_version(path, {plain(key): value for key, value in content.items()}, VERSION)
    saved: dict[str, Any] = {}
    for written, value in content.items():
        found = re.search(rf"""^[ \t\["']*{re.escape(written)}\b""", text, re.MULTILINE)
        line = text.count("\n", 0, found.start()) + 1 if found else 1
        try:
            key = _key(written)
            if key in saved:
                raise SetupError(f"{key} is set twice.")
            saved[key] = value if key == "version" else _value(key, value, path.parent)
        except SetupError as error:
            raise SetupError(f"{path}, line {line}: {error}") from None
    del saved["version"]
    return saved


def _key(written: str) -> str:
    if key := _KEYS.get(plain(written)):
        return key
    close = difflib.get_close_matches(written.lower(), _KEYS.values(), n=1)
    known = f"Is it {close[0]}?" if close else f"They are: {', '.join(_KEYS.values())}."
    raise SetupError(f"{written} is not one of a scenario's keys. {known}")


def _value(key: str, value: Any, folder: Path) -> Any:
    if key in _LENGTHS:
        Lengths.parse(key, value := str(value))
    elif isinstance(value, str):
        value = value.strip()
        if key in ("trace", "prompts"):
            value = str(folder / Path(value).expanduser())
        elif key == "slo":
            Slo.parse(value)
        else:
            value = value.lower()
    try:
        msgspec.convert({key: value}, WorkloadOptions, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).partition(" - at ")[0].replace("`", "").replace(" | null", "")
        raise SetupError(f"{key} is {value!r}. {problem}.") from None
    return value
