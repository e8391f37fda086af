"""Reads a request's JSON. A field is used, harmless, refused by name, or reported as unknown."""

import re
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from baton_router.api.errors import ApiError
from baton_router.api.options import ApiOptions

T = TypeVar("T")
B = TypeVar("B", bound="Body")

Token = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name = Annotated[str, Meta(min_length=1, max_length=256, pattern=r'^[^\s<>"\\]+$')]

# Against a number, what it costs to build a string, an array or an object.
_WEIGHT = 8
_SLICE_BYTES = 2**18

_AT_PATH = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$([^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`", re.DOTALL)


class Fields(Struct, kw_only=True):
    """A body, or an object of options in it."""

    # Fields that do not bear on the reply.
    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    # Options that Baton lacks and cannot ignore, each with the values that ask for nothing.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}


class Body(Fields, kw_only=True):
    model: str | None = None


def decode(data: bytes, kind: type[B], options: ApiOptions) -> tuple[B, list[str]]:
    """The body, and the names of its unknown fields."""
    fields = Loader(options).load(data, None)
    if not isinstance(fields, dict):
        raise ApiError(None, "The body must be a JSON object.")
    unknown: list[str] = []
    return convert(_known(fields, kind, "", unknown), kind), unknown


def _known(fields: dict[str, Any], kind: type[Fields], at: str, unknown: list[str]) -> Any:
    kept, inner = {}, _inner_fields(kind)
    for name, value in fields.items():
        if value is None:
            continue
        if name in inner:
            own = inner[name] if isinstance(value, dict) else None
            kept[name] = _known(value, own, f"{at}{name}.", unknown) if own else value
        elif name in kind.NEUTRAL:
            if value not in (neutral := kind.NEUTRAL[name]):
                only = neutral and msgspec.json.encode(neutral[0]).decode()
                raise unsupported(at + name, f"any value but {only}" if only else "this field")
        elif name not in kind.HARMLESS:
            unknown.append(at + name)
    return kept


@cache
def _inner_fields(kind: type[Fields]) -> dict[str, type[Fields] | None]:
    """Each field, with its type if that has `Fields` of its own."""
    return {
        field.name: next(filter(_has_fields, get_args(field.type)), None)
        for field in msgspec.structs.fields(kind)
    }


def _has_fields(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Fields)


class NotJson(ApiError):
    """A text that should be JSON is malformed."""


class Loader:
    """Decodes JSON texts, up to --max-body-values in all.

    The decoder holds the GIL until it is done, so no thread would shield the streams from more.
    """

    def __init__(self, options: ApiOptions) -> None:
        self._most = self._left = options.max_body_values

    def load(self, data: bytes | str, param: str | None) -> Any:
        subject = "it" if param else "The body"
        self._left -= _count_values(data, self._left)
        if self._left < 0:
            problem = (
                f"{subject} is over the limit of {self._most} JSON values (--max-body-values), "
                f"where a string, a key, an array or an object counts as {_WEIGHT}."
            )
            raise ApiError(param, problem)
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise NotJson(param, f"{subject} is not valid JSON in UTF-8: {error}.") from None
        except RecursionError:
            raise ApiError(param, f"{subject} is nested too deeply.") from None


def _count_values(data: bytes | str, enough: int) -> int:
    """Without building any, and in slices, between which other threads can run."""
    data = data.encode() if isinstance(data, str) else data
    count, quoted, escape = 0, False, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        bare, quotes = b"".join(parts[quoted::2]), len(parts) - 1
        quoted ^= quotes % 2 == 1
        count += bare.count(b",") + _WEIGHT * (bare.count(b"[") + bare.count(b"{"))
        count += _WEIGHT // 2 * quotes
        if count > enough:
            break
    return count


def convert(value: Any, kind: type[T], at: str = "") -> T:
    """Numbers may come as strings, and integers as 2.0, as with vLLM."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        parts = _AT_PATH.fullmatch(str(error))
    assert parts
    problem, path = parts[1], at + (parts[2] or "").replace("[...]", "")
    if missing := _MISSING.fullmatch(problem):
        raise ApiError(f"{path}.{missing[1]}".lstrip("."), "this field is required.")
    if problem.startswith(("Invalid value", "Invalid enum value")):
        raise unsupported(path.lstrip("."), "the value " + problem.partition("value ")[2][:100])
    raise ApiError(path.lstrip("."), f"{problem[:1].lower()}{problem[1:200]}.")


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(param, f"Baton does not support {what}.", code="unsupported_parameter")


def check_limit(param: str, amount: int, unit: str, limit: int, flag: str) -> None:
    if amount > limit:
        raise ApiError(param, f"{amount} {unit} are over the limit of {limit} ({flag}).")
