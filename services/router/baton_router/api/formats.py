"""The forms that a reply can be held to: `response_format`, and vLLM's `structured_outputs`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_router.api.body import check_limit, load
from baton_router.api.errors import ApiError
from baton_router.api.exchange import encode
from baton_router.api.options import ApiOptions
from baton_router.text import trial
from baton_router.text.grammar import ContentFormat, Grammar, GrammarTooLarge
from baton_router.text.schema import Schema, depth

ANY_OBJECT = ContentFormat("json", {"type": "object"})


class JsonSchema(Struct, kw_only=True):
    schema: Schema | None = None
    strict: bool | None = None

    def answer(self, param: str) -> ContentFormat:
        if self.schema is None:
            raise ApiError(f"{param}.schema", "this field is required.")
        return ContentFormat("json", self.schema, lenient=self.strict is False)


class ResponseFormat(Struct, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Struct, kw_only=True, forbid_unknown_fields=True):
    json: Schema | str | None = None
    regex: Annotated[str, Meta(min_length=1)] | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    json_object: bool | None = None


def requested_format(
    format: ResponseFormat | None, structured: StructuredOutputs | None
) -> tuple[ContentFormat | None, str]:
    """The form that is asked for, and the field that asks."""
    answers = []
    if format and format.type == "json_object":
        answers.append(ANY_OBJECT)
    elif format and format.type == "json_schema":
        answers.append((format.json_schema or JsonSchema()).answer("response_format.json_schema"))
    if not structured:
        return next(iter(answers), None), "response_format"

    if (schema := structured.json) is not None:
        schema = load(schema, "structured_outputs.json") if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise ApiError("structured_outputs.json", "expected a JSON schema.")
        answers.append(ContentFormat("json", schema))
    if structured.regex:
        answers.append(ContentFormat("regex", structured.regex))
    if structured.choice:
        answers.append(ContentFormat("choice", structured.choice))
    if structured.json_object:
        answers.append(ANY_OBJECT)
    if len(answers) > 1:
        raise ApiError("structured_outputs", "a reply can be held to only one form.")
    return next(iter(answers), None), "structured_outputs"


def check_schema(param: str, schema: Any, options: ApiOptions) -> None:
    check_limit(param, depth(schema), "levels", options.max_schema_depth, "--max-schema-depth")
    check_limit(param, len(encode(schema)), "bytes", options.max_schema_bytes, "--max-schema-bytes")


def tried(param: str, build: Callable[[], Grammar]) -> Grammar:
    """Blocks: call it from a thread."""
    try:
        grammar = build()
    except GrammarTooLarge:
        raise ApiError(param, "Baton cannot enforce this: its grammar is too large.") from None
    if fault := trial.fault(grammar.lark):
        raise ApiError(param, f"Baton cannot enforce this: {fault}")
    return grammar
