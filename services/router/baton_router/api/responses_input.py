"""The `input` items of /v1/responses, as the turns of a chat."""

# msgspec copies an empty default for each instance.

from typing import Any, Literal

from msgspec import Struct

from baton_router.api.arguments import INPUT, call_arguments
from baton_router.api.body import Loader
from baton_router.api.documents import document, file_text
from baton_router.api.errors import ApiError
from baton_router.api.images import Detail
from baton_router.api.responses_tools import SEARCH, ResponsesTool, declare, load
from baton_router.api.toolbox import Toolbox
from baton_router.text.chat import Call, ImagePart, Turn

# Of a chat that began with OpenAI. What these found is not in the items.
_HOSTED_CALLS = ("web_search_call", "image_generation_call")


class InputPart(Struct, kw_only=True):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
        "input_file",
    ]
    image_url: str | None = None
    detail: Detail | None = None
    text: str | None = None
    refusal: str | None = None
    file_data: str | None = None
    filename: str | None = None


class InputItem(Struct, kw_only=True):
    """One struct for all kinds, because a message may leave out its `type`."""

    type: (
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "tool_search_call",
            "tool_search_output",
            "additional_tools",
            "web_search_call",
            "image_generation_call",
            "item_reference",
        ]
        | None
    ) = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None
    tools: list[ResponsesTool] = []

    @property
    def is_reference(self) -> bool:
        """To a stored item, which takes its place before `to_turns` sees it."""
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))


def to_turns(items: list[InputItem], toolbox: Toolbox, loader: Loader) -> list[Turn]:
    turns: list[Turn] = []
    begun = False  # whether the model has had a turn, so that a prefix may be cached
    for index, item in enumerate(items):
        kind, at = item.type or "message", f"input[{index}]"
        if kind in _HOSTED_CALLS:
            continue
        if kind == "additional_tools" and not (begun and toolbox.listed):
            declare(item.tools, f"{at}.tools", toolbox)
        elif kind in ("additional_tools", "tool_search_output"):
            role: Literal["system", "tool"] = "system" if kind == "additional_tools" else "tool"
            shown = load(item.tools, f"{at}.tools", toolbox)
            turns.append(Turn(role, [shown], call_id=item.call_id))
        elif kind.endswith("_output"):
            turns.append(Turn("tool", _parts(item.output, f"{at}.output"), call_id=item.call_id))
        elif kind != "message" or item.role == "assistant":
            begun = True
            _add_to_reply(turns, item, at, toolbox, loader)
        elif item.role is None:
            raise ApiError(f"{at}.role", "this field is required.")
        else:
            parts = _parts(item.content, f"{at}.content")
            turns.append(Turn("user" if item.role == "user" else "system", parts))
    return turns


def _add_to_reply(
    turns: list[Turn], item: InputItem, at: str, toolbox: Toolbox, loader: Loader
) -> None:
    """An assistant's reasoning, text and calls are separate items, but one turn."""
    kind = item.type or "message"
    last = turns[-1] if turns and turns[-1].role == "assistant" else None
    if kind == "reasoning" or last is None or (kind == "message" and last.parts and not last.calls):
        last = Turn("assistant")
        turns.append(last)
    if kind == "reasoning":
        parts = _parts(item.content or item.summary, f"{at}.content")
        last.reasoning = "\n".join(part for part in parts if isinstance(part, str)) or None
        return
    if kind == "message":
        last.parts += _parts(item.content, f"{at}.content")
        return
    name = SEARCH.name if kind == "tool_search_call" else item.name
    if name is None:
        raise ApiError(f"{at}.name", "this field is required.")
    given = {INPUT: item.input or ""} if kind == "custom_tool_call" else item.arguments
    arguments = call_arguments(given, f"{at}.arguments", loader)
    last.calls.append(Call(item.call_id or "", toolbox.name_of(name, item.namespace), arguments))


def _parts(content: str | list[InputPart] | None, at: str) -> list[str | ImagePart]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{at}[{index}]") for index, part in enumerate(content or [])]


def _part(part: InputPart, at: str) -> str | ImagePart:
    if part.type == "input_image":
        return ImagePart(part.image_url or "", f"{at}.image_url")
    if part.type == "input_file":
        return document([file_text(part.file_data, f"{at}.file_data")], title=part.filename)
    return part.text or part.refusal or ""
