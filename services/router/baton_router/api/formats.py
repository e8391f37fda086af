"""The forms that a reply can be held to: `response_format`, and vLLM's `structured_outputs`."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Fields, Loader, check_limit
from baton_router.api.errors import ApiError
from baton_router.api.exchange import encode
from baton_router.api.options import ApiOptions
from baton_router.api.sampling import SamplingBody
from baton_router.text.grammar import ContentFormat
from baton_router.text.schema import Schema, depth

ANY_OBJECT = ContentFormat("json", {"type": "object"})
_KINDS = ("json", "regex", "choice", "grammar")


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

    def content_format(self) -> ContentFormat | None:
        if self.type == "json_schema":
            return (self.json_schema or JsonSchema()).content_format("response_format.json_schema")
        return ANY_OBJECT if self.type == "json_object" else None


Text = Annotated[str, Meta(min_length=1)]
Choices = Annotated[list[str], Meta(min_length=1)]


class StructuredOutputs(Fields, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = frozenset({"disable_any_whitespace", "disable_fallback"})
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {
        "disable_additional_properties": [False],
        "whitespace_pattern": [],
        "structural_tag": [],
    }

    json: Schema | str | None = None
    regex: Text | None = None
    choice: Choices | None = None
    grammar: Text | None = None
    json_object: bool | None = None


class FormatBody(SamplingBody, kw_only=True):
    """The `guided_` fields are vLLM's earlier names for those of `structured_outputs`."""

    HARMLESS: ClassVar[frozenset[str]] = SamplingBody.HARMLESS | {"guided_decoding_backend"}
    NEUTRAL: ClassVar[dict[str, list[Any]]] = SamplingBody.NEUTRAL | {
        "guided_whitespace_pattern": [],
        "structural_tag": [],
    }

    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: Text | None = None
    guided_choice: Choices | None = None
    guided_grammar: Text | None = None

    def requested_format(
        self, own: ContentFormat | None, param: str, options: ApiOptions
    ) -> tuple[ContentFormat | None, str]:
        """The form that is asked for, and the field that asks. `own` is from the field `param`."""
        asked = [(own, param)] if own else []
        structured = self.structured_outputs or StructuredOutputs()
        if structured.json_object:
            asked.append((ANY_OBJECT, "structured_outputs"))
        for kind in _KINDS:
            if (value := getattr(structured, kind)) is not None:
                format = _format(kind, value, f"structured_outputs.{kind}", options)
                asked.append((format, "structured_outputs"))
            if (value := getattr(self, name := f"guided_{kind}")) is not None:
                asked.append((_format(kind, value, name, options), name))
        # A client that serves several versions of vLLM sends one form under several names.
        for format, name in asked[1:]:
            if (format.kind, format.value) != (asked[0][0].kind, asked[0][0].value):
                raise ApiError(name, "a reply can be held to only one form.")
        return asked[0] if asked else (None, param)


def _format(kind: Any, value: Any, param: str, options: ApiOptions) -> ContentFormat:
    if kind == "json":
        value = Loader(options).load(value, param) if isinstance(value, str) else value
        if not isinstance(value, dict):
            raise ApiError(param, "expected a JSON schema.")
    return ContentFormat(kind, value)


def check_schema(param: str, schema: Any, options: ApiOptions) -> int:
    """Returns its size in bytes."""
    check_limit(param, depth(schema), "levels", options.max_schema_depth, "--max-schema-depth")
    size = len(encode(schema))
    check_limit(param, size, "bytes", options.max_schema_bytes, "--max-schema-bytes")
    return size
