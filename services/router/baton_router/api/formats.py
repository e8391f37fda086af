"""The forms that a reply can be held to: `response_format`, and vLLM's `structured_outputs`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Loader, check_limit
from baton_router.api.errors import ApiError
from baton_router.api.exchange import encode
from baton_router.api.options import ApiOptions
from baton_router.text.grammar import ContentFormat
from baton_router.text.schema import Schema, depth

ANY_OBJECT = ContentFormat("json", {"type": "object"})


class JsonSchema(Struct, kw_only=True):
    schema: Schema | None = None
    strict: bool | None = None

    def content_format(self, param: str) -> ContentFormat:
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
    format: ResponseFormat | None, structured: StructuredOutputs | None, options: ApiOptions
) -> tuple[ContentFormat | None, str]:
    """The form that is asked for, and the field that asks."""
    formats = []
    if format and format.type == "json_object":
        formats.append(ANY_OBJECT)
    elif format and format.type == "json_schema":
        formats.append(
            (format.json_schema or JsonSchema()).content_format("response_format.json_schema")
        )
    if not structured:
        return next(iter(formats), None), "response_format"

    if (schema := structured.json) is not None:
        if isinstance(schema, str):
            schema = Loader(options).load(schema, "structured_outputs.json")
        if not isinstance(schema, dict):
            raise ApiError("structured_outputs.json", "expected a JSON schema.")
        formats.append(ContentFormat("json", schema))
    if structured.regex:
        formats.append(ContentFormat("regex", structured.regex))
    if structured.choice:
        formats.append(ContentFormat("choice", structured.choice))
    if structured.json_object:
        formats.append(ANY_OBJECT)
    if len(formats) > 1:
        raise ApiError("structured_outputs", "a reply can be held to only one form.")
    return next(iter(formats), None), "structured_outputs"


def check_schema(param: str, schema: Any, options: ApiOptions) -> int:
    """Returns its size in bytes."""
    check_limit(param, depth(schema), "levels", options.max_schema_depth, "--max-schema-depth")
    size = len(encode(schema))
    check_limit(param, size, "bytes", options.max_schema_bytes, "--max-schema-bytes")
    return size
