"""Reads and writes the files that users name, with errors that say which file and where."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from baton.errors import SetupError

T = TypeVar("T")


def read_text(path: Path) -> str:
    """With every line end as a line feed."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: this is not UTF-8. Save it as that.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find(name: str, shipped: Path, suffix: str) -> Path:
    """The user's own file, or else the one of that name in the folder `shipped`."""
    for path in (Path(name), shipped / f"{name.lower()}{suffix}"):
        if path.exists() and not path.is_dir():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob(f"*{suffix}"))) or "none"
    raise SetupError(f"{name} is neither a file nor one of the {shipped.name} shipped: {names}.")


def read_json(path: Path, kind: type[T], version: int) -> T:
    """A file that Baton wrote."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    check_version(path, content, version)
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} is not a {kind.__name__.lower()}: {error}.") from None


def check_version(path: Path, content: Any, version: int) -> None:
    found = content.get("version") if isinstance(content, dict) else None
    if found is None:
        raise SetupError(f"{path} has no `version`. This Baton reads version {version}.")
    if str(found) != str(version):
        raise SetupError(f"{path} has version {found}, and this Baton reads version {version}.")


def check_writable(*names: str | None) -> None:
    """Call it before a long run, so that a mistyped folder does not cost the results."""
    for path in (Path(name) for name in names if name):
        existed = path.exists()
        try:
            path.open("a").close()
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
        if not existed:
            path.unlink()


def write_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")
