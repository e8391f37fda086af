"""The tools of /v1/responses."""

from typing import Any, Literal

from msgspec import Struct

from baton_router.api.body import Name
from baton_router.api.toolbox import Origin, Toolbox, custom_tool, function_tool

SEARCH = Origin("tool_search", type="tool_search")


class FunctionTool(Struct, kw_only=True, tag="function"):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class InputFormat(Struct, kw_only=True, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTextTool(Struct, kw_only=True, tag="custom", omit_defaults=True):
    name: Name
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None


class Namespace(Struct, kw_only=True, tag="namespace"):
    name: Name
    description: str | None = None
    tools: list[FunctionTool | CustomTextTool]


class ToolSearch(Struct, kw_only=True, tag="tool_search"):
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


# OpenAI runs these itself. Codex offers them unasked, and works without them.
class WebSearch(Struct, tag="web_search"): ...


class WebSearch2025(Struct, tag="web_search_2025_08_26"): ...


class WebSearchPreview(Struct, tag="web_search_preview"): ...


class WebSearchPreview2025(Struct, tag="web_search_preview_2025_03_11"): ...


class ImageGeneration(Struct, tag="image_generation"): ...


Hosted = WebSearch | WebSearch2025 | WebSearchPreview | WebSearchPreview2025 | ImageGeneration
ResponsesTool = FunctionTool | CustomTextTool | Namespace | ToolSearch | Hosted


def declare(tools: list[ResponsesTool], at: str, toolbox: Toolbox) -> None:
    """Tools for the start of the prompt. One is deferred only if the model can search for it."""
    searches = any(isinstance(t, ToolSearch) and t.execution == "client" for t in tools)
    _add(tools, at, toolbox, "marked" if searches else "none")


def load(tools: list[ResponsesTool], at: str, toolbox: Toolbox) -> str:
    """Tools that come later in the chat. Returns the text that shows them there."""
    return "".join(map(toolbox.load, _add(tools, at, toolbox, "all"))) or "No function was found."


def _add(
    tools: list[ResponsesTool], at: str, toolbox: Toolbox, defer: Literal["none", "marked", "all"]
) -> list[str]:
    names = []

    def add(tool: FunctionTool | CustomTextTool, at: str, group: str | None, note: str) -> None:
        description = "\n\n".join(filter(None, [note, tool.description])) or tool.description
        if isinstance(tool, FunctionTool):
            origin = Origin(tool.name, group)
            function = function_tool(tool.name, description, tool.parameters, tool.strict)
        else:
            origin, format = Origin(tool.name, group, "custom"), tool.format
            syntax, grammar = (format.syntax, format.definition) if format else (None, None)
            function = custom_tool(tool.name, description, syntax, grammar)
        deferred = defer == "all" or (defer == "marked" and bool(tool.defer_loading))
        names.append(toolbox.add(function, at, origin, deferred))

    for index, tool in enumerate(tools):
        place = f"{at}[{index}]"
        if isinstance(tool, FunctionTool | CustomTextTool):
            add(tool, place, None, "")
        elif isinstance(tool, Namespace):
            # It may be an MCP server's whole manual, so only the first function has it.
            note = f"About {tool.name}: {tool.description}" if tool.description else ""
            for number, member in enumerate(tool.tools):
                add(member, f"{place}.tools[{number}]", tool.name, "" if number else note)
        elif isinstance(tool, ToolSearch) and tool.execution == "client":
            function = function_tool(SEARCH.name, tool.description, tool.parameters, None)
            names.append(toolbox.add(function, place, SEARCH, defer == "all"))
        else:
            toolbox.left_out.append(str(tool.__struct_config__.tag))
    return names
