"""The request of /v1/responses. Baton stores nothing, so `input` holds the whole chat."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Loader, Name, Positive
from baton_router.api.chat_request import Effort
from baton_router.api.formats import ANY_OBJECT, JsonSchema
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import ChatSpec, Params, ToolChoice, ToolMode, thinking_variables
from baton_router.api.responses_input import InputItem, to_turns
from baton_router.api.responses_tools import ResponsesTool, declare
from baton_router.api.sampling import SamplingBody, stop_strings
from baton_router.api.toolbox import Toolbox
from baton_router.text.chat import Chat, Turn
from baton_router.text.grammar import ContentFormat


class NamedFunction(Struct, tag="function", omit_defaults=True):
    name: Name
    namespace: Name | None = None


class NamedCustom(NamedFunction, tag="custom"): ...


class SomeFunctions(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction | NamedCustom], Meta(min_length=1)]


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
    tools: list[ResponsesTool] = []
    tool_choice: ToolMode | NamedFunction | NamedCustom | SomeFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, str] = {}
    chat_template_kwargs: dict[str, Any] = {}

    def to_spec(self, options: ApiOptions) -> ChatSpec:
        toolbox = Toolbox(options)
        declare(self.tools, "tools", toolbox)
        turns = [Turn("system", [self.instructions])] if self.instructions else []
        if isinstance(self.input, str):
            turns.append(Turn("user", [self.input]))
        else:
            turns += to_turns(self.input, toolbox, Loader(options))
        effort = self.reasoning.effort if self.reasoning else None
        return ChatSpec(
            chat=Chat(turns, toolbox.listed, thinking_variables(effort, self.chat_template_kwargs)),
            tools=toolbox,
            body=self,
            stops=stop_strings(self.stop, options),
            max_tokens=self.max_output_tokens,
            tool_choice=self._tool_choice(toolbox),
            content_format=self._content_format(),
            params=Params("input", "max_output_tokens", "text.format"),
        )

    def _tool_choice(self, toolbox: Toolbox) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedFunction):
            name = toolbox.chosen(choice.name, choice.namespace)
            return ToolChoice("required", [name], parallel=False)
        if isinstance(choice, SomeFunctions):
            names = [toolbox.chosen(tool.name, tool.namespace) for tool in choice.tools]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)

    def _content_format(self) -> ContentFormat | None:
        format = self.text.format if self.text else None
        if format is None or format.type == "text":
            return None
        return ANY_OBJECT if format.type == "json_object" else format.content_format("text.format")
