"""The content blocks and tools of Anthropic's /v1/messages, as the turns and tools of a chat."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton_router.api.arguments import call_arguments, check_depth
from baton_router.api.body import Loader, Name, unsupported
from baton_router.api.documents import document, file_text
from baton_router.api.errors import ApiError
from baton_router.api.exchange import encode
from baton_router.api.toolbox import Toolbox, function_tool
from baton_router.text.chat import Call, ImagePart, Turn

# Anthropic runs these itself. A type is one of them and a date.
_HOSTED = ("web_search_", "web_fetch_", "tool_search_tool_", "advisor_")
_TOOL_TYPES = {"anyOf": [{"enum": ["custom"]}, {"pattern": f"^({'|'.join(_HOSTED)})"}]}


class CustomTool(Struct, kw_only=True):
    type: Annotated[str, Meta(extra_json_schema=_TOOL_TYPES)] | None = None
    name: Name
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Text(Struct, tag="text"):
    text: str


class ImageSource(Struct, kw_only=True):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Struct, tag="image"):
    source: ImageSource


class DocumentSource(Struct, kw_only=True):
    type: Literal["text", "content", "base64", "url", "file"]
    data: str | None = None
    content: str | list[Text | ImageBlock] = ""


class Document(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None


class SearchResult(Struct, tag="search_result"):
    content: list[Text]
    source: str | None = None
    title: str | None = None


class ToolReference(Struct, tag="tool_reference"):
    tool_name: Name


class ChangedTool(Struct, kw_only=True):
    type: Literal["tool_reference", "tool_definition"]
    name: Name = ""
    definition: CustomTool | None = None


class ToolAddition(Struct, tag="tool_addition"):
    tool: ChangedTool


class ToolRemoval(Struct, tag="tool_removal"):
    tool: ChangedTool


Shown = Text | ImageBlock | Document | SearchResult | ToolReference | ToolAddition | ToolRemoval


class Thinking(Struct, tag="thinking"):
    thinking: str


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: str | dict[str, Any] | None = None


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Shown] | None = None
    is_error: bool | None = None


# Of a chat that began with Anthropic: its models' reasoning, and the work of its own tools.
class RedactedThinking(Struct, tag="redacted_thinking"): ...


class ServerToolUse(Struct, tag="server_tool_use"): ...


class WebSearchResult(Struct, tag="web_search_tool_result"): ...


class WebFetchResult(Struct, tag="web_fetch_tool_result"): ...


class ToolSearchResult(Struct, tag="tool_search_tool_result"): ...


class AdvisorResult(Struct, tag="advisor_tool_result"): ...


HostedResult = WebSearchResult | WebFetchResult | ToolSearchResult | AdvisorResult
Dropped = RedactedThinking | ServerToolUse | HostedResult


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Shown | Thinking | ToolUse | ToolResult | Dropped] | None = None


def declare(tools: list[CustomTool], toolbox: Toolbox) -> None:
    """Tools are deferred only if the client has one of its own with which to search for them."""
    hosted_search = any((tool.type or "").startswith("tool_search_tool_") for tool in tools)
    searches = not hosted_search and any(t.input_schema and not t.defer_loading for t in tools)
    for index, tool in enumerate(tools):
        _add(tool, f"tools[{index}]", toolbox, searches and bool(tool.defer_loading))


def _add(tool: CustomTool, at: str, toolbox: Toolbox, deferred: bool) -> None:
    if tool.type and tool.type.startswith(_HOSTED):
        toolbox.left_out.append(tool.type)
    elif tool.type not in (None, "custom"):
        raise unsupported(f"{at}.type", f"the value {tool.type[:100]!r}")
    elif tool.input_schema is None:
        raise ApiError(f"{at}.input_schema", "this field is required.")
    else:
        description = tool.description
        if examples := tool.input_examples:
            check_depth(f"{at}.input_examples", examples)
            description = (
                f"{description or ''}\nExample inputs: {encode(examples).decode()}".strip()
            )
        function = function_tool(tool.name, description, tool.input_schema, tool.strict)
        toolbox.add(function, at, deferred=deferred)


def to_turns(message: InputMessage, at: str, toolbox: Toolbox, loader: Loader) -> list[Turn]:
    """The results of tools come inside a user's message, but each is a turn of its own."""
    if message.content is None:
        if message.role != "system":  # whose message may hold only settings
            raise ApiError(f"{at}.content", "this field is required.")
        return []
    if isinstance(message.content, str):
        return [Turn(message.role, [message.content])]
    own = Turn(message.role)
    results, thoughts = [], []
    for index, block in enumerate(message.content):
        param = f"{at}.content[{index}]"
        if isinstance(block, Shown):
            own.parts += _shown(block, param, toolbox)
        elif isinstance(block, ToolResult) != (message.role != "assistant"):
            raise ApiError(f"{param}.type", f"a message of the {message.role} cannot hold this.")
        elif isinstance(block, ToolResult):
            parts = to_parts(block.content or "", f"{param}.content", toolbox)
            if block.is_error and isinstance(parts[0], str):
                parts[0] = f"Error: {parts[0]}"
            results.append(Turn("tool", parts, call_id=block.tool_use_id))
        elif isinstance(block, ToolUse):
            arguments = call_arguments(block.input, f"{param}.input", loader)
            own.calls.append(Call(block.id, block.name, arguments))
        elif isinstance(block, Thinking):
            thoughts.append(block.thinking)
    own.reasoning = "".join(thoughts) if thoughts else None
    return results if results and not own.parts else [*results, own]


def to_parts(content: str | Sequence[Shown], at: str, toolbox: Toolbox) -> list[str | ImagePart]:
    if isinstance(content, str):
        return [content]
    shown = (_shown(block, f"{at}[{index}]", toolbox) for index, block in enumerate(content))
    return [part for parts in shown for part in parts]


def _shown(block: Shown, at: str, toolbox: Toolbox) -> list[str | ImagePart]:
    match block:
        case Text():
            return [block.text]
        case ImageBlock(source=source):
            url = source.url if source.type == "url" else f"data:;base64,{source.data}"
            return [ImagePart(url, f"{at}.source")]
        case Document():
            return _document(block, f"{at}.source", toolbox)
        case SearchResult():
            texts = [each.text for each in block.content]
            return [document(texts, title=block.title, source=block.source)]
        case ToolReference():
            return [toolbox.load(block.tool_name)]
        case ToolAddition(tool=tool):
            if tool.definition:
                _add(tool.definition, f"{at}.tool.definition", toolbox, bool(toolbox.listed))
            return [toolbox.load(tool.definition.name if tool.definition else tool.name)]
        case ToolRemoval(tool=tool):
            return [toolbox.remove(tool.name)]


def _document(block: Document, at: str, toolbox: Toolbox) -> list[str | ImagePart]:
    source = block.source
    if source.type == "content":
        parts = to_parts(source.content, f"{at}.content", toolbox)
    else:
        parts = [source.data or "" if source.type == "text" else file_text(source.data, at)]
    texts = [part for part in parts if isinstance(part, str)]
    images = [part for part in parts if isinstance(part, ImagePart)]
    return [document(texts, title=block.title, context=block.context), *images]
