"""The request of /v1/responses. Baton stores nothing, so `input` holds the whole chat."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Loader, Name, Positive
from baton_router.api.chat_request import Effort
from baton_router.api.errors import ApiError
from baton_router.api.formats import ANY_OBJECT, JsonSchema
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import (
    ChatSpec,
    Params,
    ToolChoice,
    call_arguments,
    function_tool,
    thinking_variables,
)
from baton_router.api.sampling import SamplingBody, stop_strings
from baton_router.text.chat import Call, Chat, ImagePart, Turn
from baton_router.text.grammar import ContentFormat


class InputPart(Struct, kw_only=True):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
    ]
    image_url: str | None = None
    detail: Literal["auto", "high"] | None = None
    text: str | None = None
    refusal: str | None = None


class InputItem(Struct, kw_only=True):
    """One struct for all kinds, because a message may leave out its `type`."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[InputPart] | None = None


class FunctionTool(Struct, kw_only=True):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Struct, tag="function"):
    name: Name


class SomeFunctions(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], Meta(min_length=1)]


class TextFormat(JsonSchema, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None


class TextOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct, kw_only=True, forbid_unknown_fields=True):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesRequest(SamplingBody, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = SamplingBody.HARMLESS - {"metadata"} | {
        "stream_options",
        "client_metadata",
    }
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "previous_response_id": [None],
        # The reasoning comes back as text, which serves a client as well as a ciphertext.
        "include": [["reasoning.encrypted_content"], []],
    }

    input: str | list[InputItem]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | SomeFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def to_spec(self, options: ApiOptions) -> ChatSpec:
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            turns.append(Turn("user", [self.input]))
        else:
            loader = Loader(options)
            for index, item in enumerate(self.input):
                _add(turns, item, f"input[{index}]", loader)
        tools = [function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools]
        effort = self.reasoning.effort if self.reasoning else None
        return ChatSpec(
            chat=Chat(turns, tools, thinking_variables(effort, self.chat_template_kwargs)),
            body=self,
            stops=stop_strings(self.stop, options),
            max_tokens=self.max_output_tokens,
            tool_choice=self._tool_choice(),
            content_format=self._content_format(),
            params=Params("input", "max_output_tokens", "text.format"),
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedFunction):
            return ToolChoice("required", [choice.name], parallel=False)
        if isinstance(choice, SomeFunctions):
            names = [tool.name for tool in choice.tools]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)

    def _content_format(self) -> ContentFormat | None:
        format = self.text.format if self.text else None
        if format is None or format.type == "text":
            return None
        return ANY_OBJECT if format.type == "json_object" else format.content_format("text.format")


def _add(turns: list[Turn], item: InputItem, at: str, loader: Loader) -> None:
    """An assistant's reasoning, text and calls are separate items, but one turn."""
    kind = item.type or "message"
    if kind == "function_call_output":
        turns.append(Turn("tool", _parts(item.output, f"{at}.output"), call_id=item.call_id))
        return
    if kind == "message" and item.role != "assistant":
        if item.role is None:
            raise ApiError(f"{at}.role", "this field is required.")
        turns.append(
            Turn("user" if item.role == "user" else "system", _parts(item.content, f"{at}.content"))
        )
        return

    last = turns[-1] if turns and turns[-1].role == "assistant" else None
    if kind == "reasoning" or last is None or (kind == "message" and last.parts and not last.calls):
        last = Turn("assistant")
        turns.append(last)
    if kind == "reasoning":
        last.reasoning = "\n".join(_texts(item.content or item.summary)) or None
    elif kind == "message":
        last.parts += _parts(item.content, f"{at}.content")
    elif item.name is None:
        raise ApiError(f"{at}.name", "this field is required.")
    else:
        arguments = call_arguments(item.arguments, f"{at}.arguments", loader)
        last.calls.append(Call(item.call_id or "", item.name, arguments))


def _parts(content: str | list[InputPart] | None, at: str) -> list[str | ImagePart]:
    parts: list[str | ImagePart] = [*_texts(content)]
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if part.type == "input_image":
            parts[index] = ImagePart(part.image_url or "", f"{at}[{index}].image_url")
    return parts


def _texts(content: str | list[InputPart] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.text or part.refusal or "" for part in content or []]
