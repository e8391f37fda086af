"""The request of Anthropic's /v1/messages."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_router.api.body import Name, Positive
from baton_router.api.errors import ApiError
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import ChatSpec, Params, ToolChoice, check_depth, function_tool
from baton_router.api.sampling import SamplingBody, stop_strings
from baton_router.text.chat import Call, Chat, ImagePart, Turn
from baton_router.text.grammar import ContentFormat


class Text(Struct, tag="text"):
    text: str


class ImageSource(Struct, kw_only=True):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Struct, tag="image"):
    source: ImageSource

    def image(self, param: str) -> ImagePart:
        source = self.source
        url = source.url if source.type == "url" else f"data:;base64,{source.data}"
        return ImagePart(url, f"{param}.source")


class Thinking(Struct, tag="thinking"):
    thinking: str


class RedactedThinking(Struct, tag="redacted_thinking"):
    """Another model's reasoning, which only Anthropic can read."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any] | None = None


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | ImageBlock] | None = None
    is_error: bool | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Text | ImageBlock | Thinking | RedactedThinking | ToolUse | ToolResult]


class CustomTool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolUseChoice(Struct, kw_only=True):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct, kw_only=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Positive | None = None  # a target in Anthropic's API, not a limit


class OutputFormat(Struct, kw_only=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(SamplingBody, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = SamplingBody.HARMLESS | {
        "cache_control",
        "context_management",
        "inference_geo",
        "speed",
        "user_profile_id",
        "workspace_id",
    }

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[Text] = ""
    max_tokens: Positive | None = None
    tools: list[CustomTool] = []
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        turns = [Turn("system", _parts(self.system, "system"))] if self.system else []
        for index, message in enumerate(self.messages):
            turns += _turns(message, f"messages[{index}]")
        tools = [function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        # Unless they ask for thinking, clients take the first block of a reply for its text.
        variables: dict[str, Any] = {
            "enable_thinking": bool(self.thinking and self.thinking.type != "disabled")
        }
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        last = turns[-1]
        if last.role == "assistant" and not any(last.parts) and not last.calls:
            turns.pop()
        prefilled = last.role == "assistant" and any(last.parts) and not last.calls
        return Chat(turns, tools, variables | self.chat_template_kwargs, not prefilled, prefilled)


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Positive
    stop_sequences: list[str] = []

    def to_spec(self, options: ApiOptions) -> ChatSpec:
        format = self.output_config.format if self.output_config else None
        return ChatSpec(
            chat=self.chat(),
            body=self,
            stops=stop_strings(self.stop_sequences or self.stop, options, "stop_sequences"),
            max_tokens=self.max_tokens,
            tool_choice=self._tool_choice(),
            content_format=ContentFormat("json", format.schema) if format else None,
            params=Params(content_format="output_config.format"),
            fit_reply=True,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice or ToolUseChoice(type="auto")
        if choice.type != "tool":
            parallel = not choice.disable_parallel_tool_use
            return ToolChoice("required" if choice.type == "any" else choice.type, None, parallel)
        if choice.name is None:
            raise ApiError("tool_choice.name", "this field is required.")
        return ToolChoice("required", [choice.name], parallel=False)


def _turns(message: InputMessage, at: str) -> list[Turn]:
    """The results of tools come inside a user's message, but each is a turn of its own."""
    if isinstance(message.content, str):
        return [Turn(message.role, [message.content])]
    own = Turn(message.role)
    results, thoughts = [], []
    for index, block in enumerate(message.content):
        param = f"{at}.content[{index}]"
        if isinstance(block, Text):
            own.parts.append(block.text)
        elif isinstance(block, ImageBlock):
            own.parts.append(block.image(param))
        elif isinstance(block, ToolResult) != (message.role != "assistant"):
            raise ApiError(f"{param}.type", f"a message of the {message.role} cannot hold this.")
        elif isinstance(block, ToolResult):
            parts = _parts(block.content or "", f"{param}.content")
            if block.is_error and isinstance(parts[0], str):
                parts[0] = f"Error: {parts[0]}"
            results.append(Turn("tool", parts, call_id=block.tool_use_id))
        elif isinstance(block, ToolUse):
            check_depth(f"{param}.input", block.input)
            own.calls.append(Call(block.id, block.name, block.input or {}))
        elif isinstance(block, Thinking):
            thoughts.append(block.thinking)
    own.reasoning = "".join(thoughts) if thoughts else None
    return results if results and not own.parts else [*results, own]


def _parts(content: str | Sequence[Text | ImageBlock], at: str) -> list[str | ImagePart]:
    if isinstance(content, str):
        return [content]
    return [
        block.text if isinstance(block, Text) else block.image(f"{at}[{index}]")
        for index, block in enumerate(content)
    ]
