"""The request of /v1/chat/completions, with messages in all the forms that clients send."""

# msgspec copies an empty default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from baton_router.api.body import Count, Loader, Name, Positive
from baton_router.api.choices import ChoicesBody
from baton_router.api.errors import ApiError
from baton_router.api.formats import requested_format
from baton_router.api.options import ApiOptions
from baton_router.api.prepare import (
    ChatSpec,
    Params,
    ToolChoice,
    call_arguments,
    thinking_variables,
)
from baton_router.api.sampling import stop_strings
from baton_router.text.chat import Call, Chat, ImagePart, Turn

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ImageUrl(Struct):
    url: str
    detail: Literal["auto", "high"] | None = None


class ContentPart(Struct, kw_only=True):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking", "image_url"] = "text"
    image_url: ImageUrl | str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class FunctionCall(Struct, kw_only=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class ChatMessage(Struct, kw_only=True):
    """Clients send replies back with whatever their SDK added, so other fields are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    audio: None = None


# These stay dicts, because a template prints their keys in the order that the client wrote them.
class Function(TypedDict):
    name: Name
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]


class Tool(TypedDict):
    type: NotRequired[Literal["function"] | None]
    function: Function


class FunctionName(Struct):
    name: Name


class NamedTool(Struct, tag="function"):
    function: FunctionName


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Meta(min_length=1)]


class SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatRequest(ChoicesBody, kw_only=True):
    HARMLESS: ClassVar[frozenset[str]] = ChoicesBody.HARMLESS | {"prediction"}
    NEUTRAL: ClassVar[dict[str, list[Any]]] = ChoicesBody.NEUTRAL | {
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none"],
        "echo": [False],
        "add_special_tokens": [False],
        "include_reasoning": [True],
    }

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_spec(self, options: ApiOptions) -> ChatSpec:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs", "it needs `logprobs` to be true.")
        variables = thinking_variables(self.reasoning_effort, self.chat_template_kwargs)
        chat = to_chat(
            self.messages,
            self.tools,
            variables,
            self.add_generation_prompt,
            self.continue_final_message,
            options,
        )
        content_format, format_param = requested_format(
            self.response_format, self.structured_outputs, options
        )
        length_param = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return ChatSpec(
            chat=chat,
            body=self,
            stops=stop_strings(self.stop, options),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            tool_choice=self._tool_choice(),
            content_format=content_format,
            params=Params(max_tokens=length_param, content_format=format_param),
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return ToolChoice("required", [choice.function.name], parallel=False)
        if isinstance(choice, SomeTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)


def to_chat(
    messages: list[ChatMessage],
    tools: list[Tool],
    variables: dict[str, Any],
    add_header: bool | None,
    continue_last: bool,
    options: ApiOptions,
) -> Chat:
    if add_header and continue_last:
        raise ApiError("continue_final_message", "it excludes `add_generation_prompt`.")
    loader = Loader(options)
    turns = [_turn(each, f"messages[{index}]", loader) for index, each in enumerate(messages)]
    listed = []
    for tool in tools:
        function = {key: value for key, value in tool["function"].items() if value is not None}
        listed.append({**tool, "type": "function", "function": function})
    return Chat(
        turns, listed, variables, add_header is not False and not continue_last, continue_last
    )


def _turn(message: ChatMessage, at: str, loader: Loader) -> Turn:
    role = message.role
    turn = Turn(
        "system" if role == "developer" else "tool" if role == "function" else role,
        call_id=message.tool_call_id,
        name=message.name,
    )
    content = message.content or message.refusal or []
    thoughts = []
    for index, part in enumerate([content] if isinstance(content, str) else content):
        if isinstance(part, str):
            turn.parts.append(part)
        elif part.type == "image_url":
            url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
            turn.parts.append(ImagePart(url or "", f"{at}.content[{index}].image_url"))
        elif part.type == "thinking":
            thoughts.append(part.thinking or "")
        else:
            turn.parts.append(part.text or part.refusal or "")
    if role != "assistant":
        if message.tool_calls or message.function_call:
            raise ApiError(f"{at}.tool_calls", "only an assistant's message can have calls.")
        return turn

    turn.reasoning = message.reasoning_content or message.reasoning or "".join(thoughts) or None
    for index, call in enumerate(message.tool_calls or []):
        param = f"{at}.tool_calls[{index}].function.arguments"
        arguments = call_arguments(call.function.arguments, param, loader)
        turn.calls.append(Call(call.id or "", call.function.name, arguments))
    if legacy := message.function_call:
        arguments = call_arguments(legacy.arguments, f"{at}.function_call.arguments", loader)
        turn.calls.append(Call("", legacy.name, arguments))
    return turn
