"""Text that agent clients put into a chat by themselves, and that would defeat the prefix cache."""

import re
from dataclasses import replace
from itertools import takewhile

from baton_router.text.chat import ImagePart, Turn
from baton_router.text.template import ChatTemplate

# A gateway may join the system text to this line without a newline, so it ends with its fields.
_BILLING_LINE = re.compile(
    r"\s*x-anthropic-billing-header:(?:(?:[ \t]*[\w-]+=[^;\s]*(?:;|(?!\S)))+|.*)\s*"
)
_TOKENS_LEFT = re.compile(r"<total_tokens>\w+ tokens left</total_tokens>\s*")
_REMINDER = re.compile(
    r"\s*<(system[-_]reminder|environment_details|environment_context|total_tokens"
    r"|task-notification|subagent_notification)>"
)


def cacheable(turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    """The chat in a form where each step of a tool loop begins with the prompt before it."""
    system = list(takewhile(lambda turn: turn.role == "system", turns))
    rest = turns[len(system) :]
    if template.shows_reasoning:
        rest = _reminders_in_results(rest, template)
    return [*filter(None, map(_without_accounting, system)), *rest] or [Turn("system")]


def _without_accounting(turn: Turn) -> Turn | None:
    """Claude Code begins and ends its system text with figures that change in every request."""
    parts: list[str | ImagePart] = []
    for part in turn.parts:
        if not isinstance(part, str):
            parts.append(part)
        elif (text := _strip_accounting(part)) or not part:
            parts.append(text)
    return replace(turn, parts=parts) if parts or not turn.parts else None


def _strip_accounting(text: str) -> str:
    if line := _BILLING_LINE.match(text):
        text = text[line.end() :]
    end = len(text)
    while (start := text.rfind("<total_tokens>", 0, end)) >= 0:
        if not _TOKENS_LEFT.fullmatch(text, start, end):
            break
        end = start
    return text if end == len(text) else text[:end].rstrip()


def _reminders_in_results(turns: list[Turn], template: ChatTemplate) -> list[Turn]:
    """A template takes any user's turn for a new question, and drops the reasoning before it.

    So a reminder joins the tool's result that it follows, or the one that it comes just before.
    """
    kept: list[Turn] = []
    held: list[Turn] = []
    gap = "" if template.part_separator else "\n\n"  # as a part, either makes a blank line
    for turn in turns:
        in_loop = kept and (kept[-1].role == "tool" or kept[-1].calls)
        if in_loop and _is_reminder(turn, template):
            if kept[-1].role == "tool":
                kept[-1].parts += [gap, *turn.parts]
            else:
                held.append(turn)
        elif turn.role == "tool":
            before = [part for each in held for part in (*each.parts, gap)]
            kept.append(replace(turn, parts=[*before, *turn.parts]))
            held = []
        else:
            kept += [*held, turn]
            held = []
    return kept + held


def _is_reminder(turn: Turn, template: ChatTemplate) -> bool:
    if turn.role == "system":
        return not template.takes_late_system
    return turn.role == "user" and all(map(_is_only_reminders, turn.parts))


def _is_only_reminders(part: str | ImagePart) -> bool:
    if not isinstance(part, str):
        return False
    end = 0
    while opener := _REMINDER.match(part, end):
        closer = f"</{opener[1]}>"
        if (found := part.find(closer, opener.end())) < 0:
            return False
        end = found + len(closer)
    return not part[end:].strip()
