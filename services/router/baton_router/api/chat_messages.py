"""The messages and tools of /v1/chat/completions, in all the forms that clients send."""

from typing import Any, Literal, NotRequired, TypedDict

from msgspec import Struct

from baton_router.api.arguments import INPUT, call_arguments
from baton_router.api.body import Loader, Name
from baton_router.api.documents import document, file_text
from baton_router.api.errors import ApiError
from baton_router.api.images import Detail
from baton_router.api.options import ApiOptions
from baton_router.api.toolbox import Origin, Toolbox, custom_tool
from baton_router.text.chat import Call, Chat, ImagePart, Turn


class ImageUrl(Struct):
    url: str
    detail: Detail | None = None


class File(Struct, kw_only=True):
    file_data: str | None = None
    filename: str | None = None


PartType = Literal["text", "input_text", "output_text", "refusal", "thinking", "image_url", "file"]


class ContentPart(Struct, kw_only=True):
    type: PartType = "text"
    file: File | None = None
    image_url: ImageUrl | str | None = None
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


class FunctionCall(Struct, kw_only=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class CustomCall(Struct, kw_only=True):
    name: str
    input: str | None = None


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None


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


class InputGrammar(Struct, kw_only=True):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Struct, kw_only=True):
    grammar: InputGrammar | None = None


class Custom(Struct, kw_only=True):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Tool(TypedDict, total=False):
    type: Literal["function", "custom"] | None
    function: Function
    custom: Custom


def to_toolbox(tools: list[Tool], options: ApiOptions) -> Toolbox:
    toolbox = Toolbox(options)
    for index, tool in enumerate(tools):
        at = f"tools[{index}]"
        if "function" in tool and "custom" not in tool:
            function = {key: value for key, value in tool["function"].items() if value is not None}
            toolbox.add({**tool, "type": "function", "function": function}, at)
        elif custom := tool.get("custom"):
            grammar = custom.format.grammar if custom.format else None
            syntax, text = (grammar.syntax, grammar.definition) if grammar else (None, None)
            function = custom_tool(custom.name, custom.description, syntax, text)
            toolbox.add(function, at, Origin(custom.name, type="custom"))
        else:
            raise ApiError(f"{at}.{tool.get('type') or 'function'}", "this field is required.")
    return toolbox


def to_chat(
    messages: list[ChatMessage],
    toolbox: Toolbox,
    variables: dict[str, Any],
    add_header: bool | None,
    continue_last: bool,
    options: ApiOptions,
) -> Chat:
    if add_header and continue_last:
        raise ApiError("continue_final_message", "it excludes `add_generation_prompt`.")
    loader = Loader(options)
    turns = [_turn(each, f"messages[{index}]", loader) for index, each in enumerate(messages)]
    header = add_header is not False and not continue_last
    return Chat(turns, toolbox.listed, variables, header, continue_last)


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
        elif part.type == "file":
            file = part.file or File()
            text = file_text(file.file_data, f"{at}.content[{index}].file.file_data")
            turn.parts.append(document([text], title=file.filename))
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
        turn.calls.append(_call(call, f"{at}.tool_calls[{index}].function", loader))
    if legacy := message.function_call:
        arguments = call_arguments(legacy.arguments, f"{at}.function_call.arguments", loader)
        turn.calls.append(Call("", legacy.name, arguments))
    return turn


def _call(call: ToolCall, at: str, loader: Loader) -> Call:
    if call.custom:
        return Call(call.id or "", call.custom.name, {INPUT: call.custom.input or ""})
    if call.function is None:
        raise ApiError(at, "this field is required.")
    arguments = call_arguments(call.function.arguments, f"{at}.arguments", loader)
    return Call(call.id or "", call.function.name, arguments)
