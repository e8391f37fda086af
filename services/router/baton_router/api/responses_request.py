"""The request of /v1/responses. `to_spec` needs the whole chat in `input`: see `stored.history`."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Count, Fields, Loader, Name, Positive
from baton_router.api.formats import ANY_OBJECT, FormatBody, JsonSchema
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import ChatSpec, Params, ToolChoice, ToolMode, Verbosity
from baton_router.api.responses_input import InputItem, to_turns
from baton_router.api.responses_tools import ResponsesTool, declare
from baton_router.api.sampling import stop_strings
from baton_router.api.thinking import thinking_variables
from baton_router.api.toolbox import Toolbox
from baton_router.text.chat import Chat, Turn
from baton_router.text.grammar import ContentFormat
from baton_router.text.template import Effort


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


class TextOptions(Fields, kw_only=True):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Fields, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = frozenset({"generate_summary"})
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"mode": ["standard"]}

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


# The reasoning comes back as text, which serves a client as well as a ciphertext. The others are
# of items that no reply has.
Includable = Literal[
    "reasoning.encrypted_content",
    "web_search_call.results",
    "web_search_call.action.sources",
    "file_search_call.results",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "message.input_image.image_url",
]


class ResponsesRequest(FormatBody, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = FormatBody.HARMLESS | {
        "stream_options",
        "client_metadata",
    }
    NEUTRAL: ClassVar[dict[str, list[Any]]] = FormatBody.NEUTRAL | {
        "top_logprobs": [0],
        "conversation": [],
        "prompt": [],
        "context_management": [[]],
        "previous_input_messages": [[]],
        "enable_response_messages": [False],
    }

    input: str | list[InputItem]
    store: bool = True
    background: bool = False
    previous_response_id: Annotated[str, Meta(max_length=256)] | None = None
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: list[ResponsesTool] = []
    tool_choice: ToolMode | NamedFunction | NamedCustom | SomeFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: Count | None = None  # of the provider's own tools, of which Baton calls none
    include: list[Includable] = []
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
        format, param = self.requested_format(self._content_format(), "text.format", options)
        return ChatSpec(
            chat=Chat(turns, toolbox.listed, thinking_variables(effort, self.chat_template_kwargs)),
            tools=toolbox,
            body=self,
            stops=stop_strings(self.stop, options),
            max_tokens=self.max_output_tokens,
            tool_choice=self._tool_choice(toolbox),
            content_format=format,
            params=Params("input", "max_output_tokens", param, "text.verbosity"),
            verbosity=self.text.verbosity if self.text else None,
            drop_oldest=self.truncation == "auto",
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
