"""Reads a request's JSON. Every field is used, known to be harmless, or refused by name."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton_router.api.errors import ApiError

T = TypeVar("T")
B = TypeVar("B", bound="Body")

Token = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name = Annotated[str, Meta(min_length=1, max_length=256, pattern=r'^[^\s<>"\\]+$')]

_AT_PATH = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$([^`]*)`)?", re.DOTALL)
_ABOUT_FIELD = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    # Fields that do not bear on the reply.
    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    # Options that Baton lacks, each with the values that ask for nothing.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    model: str | None = None


def decode(data: bytes, kind: type[B]) -> B:
    fields = load(data, None)
    if not isinstance(fields, dict):
        raise ApiError(None, "The body must be a JSON object.")
    kept = {}
    for name, value in fields.items():
        if value is None or name in kind.HARMLESS:
            continue
        if name not in kind.NEUTRAL:
            kept[name] = value
        elif value not in kind.NEUTRAL[name]:
            only = msgspec.json.encode(kind.NEUTRAL[name][0]).decode()
            raise unsupported(name, f"any value but {only}")
    return convert(kept, kind)


def load(data: bytes | str, param: str | None) -> Any:
    subject = "it" if param else "The body"
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(param, f"{subject} is not valid JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise ApiError(param, f"{subject} is nested too deeply.") from None


def convert(value: Any, kind: type[T], at: str = "") -> T:
    """Numbers may come as strings, and integers as 2.0, as with vLLM."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        parts = _AT_PATH.fullmatch(str(error))
    assert parts
    problem, path = parts[1], at + (parts[2] or "").replace("[...]", "")
    if about := _ABOUT_FIELD.fullmatch(problem):
        param = f"{path}.{about[2][:100]}".lstrip(".")
        if about[1] == "contains unknown":
            raise unsupported(param, "this field")
        raise ApiError(param, "this field is required.")
    if problem.startswith(("Invalid value", "Invalid enum value")):
        raise unsupported(path.lstrip("."), "the value " + problem.partition("value ")[2][:100])
    raise ApiError(path.lstrip("."), f"{problem[:1].lower()}{problem[1:200]}.")


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(param, f"Baton does not support {what}.", code="unsupported_parameter")


def check_limit(param: str, amount: int, unit: str, limit: int, flag: str) -> None:
    if amount > limit:
        raise ApiError(param, f"{amount} {unit} are over the limit of {limit} ({flag}).")
