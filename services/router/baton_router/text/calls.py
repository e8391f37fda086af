"""The ways that models write tool calls."""

from dataclasses import dataclass

from baton_router.text.schema import Schema

Functions = dict[str, Schema]  # each function's name, and the schema of its arguments


@dataclass(frozen=True)
class CallFormat:
    opener: str
    closer: str
    arguments_key: str | None  # None where the call is XML, not JSON
    bare: bool = False  # the opener is optional, and calls come only at the start of a reply


XML = CallFormat("<tool_call>", "</tool_call>", None)
HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = CallFormat("<|python_tag|>", "", "parameters", bare=True)

# By vLLM's names for them.
FORMATS = {"qwen3_xml": XML, "qwen3_coder": XML, "hermes": HERMES, "llama3_json": LLAMA}


def declared_name(written: str, functions: Functions) -> str | None:
    """The one function that the model can mean, despite a wrong case or OpenAI's prefix."""
    if written in functions:
        return written
    meant = written.removeprefix("functions.")
    if meant in functions:
        return meant
    alike = [name for name in functions if name.lower() == meant.lower()]
    return alike[0] if len(alike) == 1 else None
