"""The arguments of a call that a client sends back."""

from typing import Any

import pydantic_core

from baton_router.api.body import Loader, NotJson
from baton_router.api.errors import ApiError
from baton_router.text.schema import depth

INPUT = "input"  # the one parameter of the function that stands for a custom tool

_DEEPEST_VALUE = 128  # of arguments and variables, which are walked by recursion


def call_arguments(
    given: str | dict[str, Any] | None, param: str, loader: Loader
) -> dict[str, Any]:
    """Of a call in the history. It may be one that was cut off, or that the model got wrong."""
    arguments = given
    if isinstance(given, str):
        try:
            arguments = loader.load(given, param) if given.strip() else None
        except NotJson:
            arguments = salvaged(given)
    if not isinstance(arguments, dict | None):
        raise ApiError(param, "expected a JSON object.")
    check_depth(param, arguments)
    return arguments or {}


def salvaged(text: str) -> dict[str, Any]:
    """The arguments as far as they go, or else their text as one argument."""
    try:
        value = pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": text}


def check_depth(param: str, value: Any) -> None:
    if depth(value) > _DEEPEST_VALUE:
        raise ApiError(param, f"it is nested more than {_DEEPEST_VALUE} levels deep.")
