"""A chat, as every route hands it over, and how it is fitted to a template."""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import count, groupby, takewhile
from typing import Any, Literal

from baton_router.text.template import ChatTemplate, Message

_TOOLS_NOTE = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, reply in this form:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


@dataclass
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class ImagePart:
    url: str
    param: str  # where the request has it, for errors


@dataclass
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | ImagePart] = field(default_factory=list)
    reasoning: str | None = None
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's turn answers
    name: str | None = None


@dataclass
class Chat:
    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)  # in the form of OpenAI's chat route
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    add_header: bool = True
    continue_last: bool = False

    @property
    def images(self) -> list[ImagePart]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, ImagePart)]


def fit(turns: list[Turn], tools: list[Any], template: ChatTemplate) -> list[Message]:
    """Messages that the template takes, with the control tokens in their text disguised."""
    if template.calls.style == "kimi":
        turns = _with_kimi_ids(turns)
    elif template.calls.style == "dsml":
        turns = _results_in_order(turns)
    messages = [_message(turn, template) for turn in turns]
    if not template.takes_tools:
        messages = _spell_out_tools(messages, template.disguise_special(tools))
    elif not template.takes_parallel_calls:
        messages = [single for message in messages for single in _one_call_each(message)]

    system = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(system) :]
    if not template.takes_late_system:
        system = [_joined("system", system, "\n\n")] if len(system) > 1 else system
        # Moving a late one to the front would change the prefix of every later prompt.
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
    if template.needs_user:
        roles = [message["role"] for message in rest]
        if "user" not in roles or roles[0] == "tool":
            rest.insert(0, {"role": "user", "content": ""})
    if system and not template.takes_system:
        return [_joined("user", system + rest[:1], "\n\n"), *rest[1:]]
    return system + rest


def _with_kimi_ids(turns: list[Turn]) -> list[Turn]:
    """Kimi sees a call's name only in its id, `functions.NAME:N`, with N counting a chat's calls.

    Clients get ids of their API's form, which are unique even if they cut a chat short.
    """
    fitted: list[Turn] = []
    numbers, waiting = count(), list[tuple[str, str]]()  # a call's id as given, and as shown
    for turn in turns:
        if turn.calls:
            calls = [replace(call, id=_kimi_id(call, next(numbers))) for call in turn.calls]
            waiting = waiting if fitted and fitted[-1].calls else []
            waiting += [(old.id, new.id) for old, new in zip(turn.calls, calls, strict=True)]
            turn = replace(turn, calls=calls)
        elif turn.role == "tool" and waiting:
            at = next((n for n, (id, _) in enumerate(waiting) if id == turn.call_id), 0)
            turn = replace(turn, call_id=waiting.pop(at)[1])
        fitted.append(turn)
    return fitted


def _kimi_id(call: Call, number: int) -> str:
    stem = f"functions.{call.name}:"
    return call.id if re.sub(r"[0-9]+$", "", call.id) == stem != call.id else f"{stem}{number}"


def _results_in_order(turns: list[Turn]) -> list[Turn]:
    """Where a result shows no id, only its place tells which call it answers."""
    ordered: list[Turn] = []
    for are_results, group in groupby(turns, lambda turn: turn.role == "tool"):
        run = list(group)
        if are_results and ordered:
            places: dict[str | None, int] = {c.id: n for n, c in enumerate(ordered[-1].calls)}
            if all(turn.call_id in places for turn in run):
                run.sort(key=lambda turn: places[turn.call_id])
        ordered += run
    return ordered


def _message(turn: Turn, template: ChatTemplate) -> Message:
    message: Message = {"role": turn.role, "content": ""}
    if turn.reasoning is not None:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in turn.calls
        ]
    if turn.call_id is not None:
        message["tool_call_id"] = turn.call_id
    if turn.name is not None:
        message["name"] = turn.name
    # A system prompt may speak of <tool_call>, and an earlier reply may hold its <think>.
    trusted = turn.role in ("system", "assistant")
    disguise = template.disguise_special if trusted else template.disguise_markup
    message = disguise(message)
    for is_text, parts in groupby(turn.parts, lambda part: isinstance(part, str)):
        if is_text:
            # Joined first, or two parts could spell a control token between them.
            message["content"] += disguise(template.part_separator.join(map(str, parts)))
        else:
            message["content"] += template.image_marker * len(list(parts))
    return message


def _one_call_each(message: Message) -> list[Message]:
    calls = message.get("tool_calls", [])
    if len(calls) < 2:
        return [message]
    later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later]


def _spell_out_tools(messages: list[Message], tools: list[Any]) -> list[Message]:
    """A template that knows no tools would drop them without a word."""
    spelled: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in group)
            spelled.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [_dump(call["function"]) for call in message.pop("tool_calls", [])]
            texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            spelled.append(message | {"content": "\n".join(filter(None, texts))})
    if not tools:
        return spelled
    note = {"content": _TOOLS_NOTE.format(tools="\n".join(map(_dump, tools)))}
    own = spelled[:1] if spelled[0]["role"] == "system" else []
    return [_joined("system", [*own, note], "\n\n"), *spelled[len(own) :]]


def _joined(role: str, messages: list[Message], separator: str) -> Message:
    return {"role": role, "content": separator.join(message["content"] for message in messages)}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
