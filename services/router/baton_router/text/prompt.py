"""A chat's tokens, and the positions where later prompts will branch off them.

No template is known by name. A likely later chat is rendered too, and the two are compared.
"""

import re
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from baton.protocol.images import Image
from baton_router.text.chat import Call, Chat, Turn, fit
from baton_router.text.parser import Reasoning
from baton_router.text.template import ChatTemplate, TemplateRefusal
from baton_router.text.tokenizer import Tokenizer

# Computing fewer tokens than this costs less than the slot of their checkpoint is worth.
_FEWEST_TOKENS = 16
_WINDOW_CHARS = 256
_OTHER_TEXT = "\N{SYMBOL FOR NULL}"  # which no real message begins with
_USER = Turn("user", [_OTHER_TEXT])
_NEXT_TURN = [Turn("assistant", [_OTHER_TEXT]), _USER]
_NEXT_STEP = [
    Turn("assistant", calls=[Call("call00000", "f", {})]),
    Turn("tool", [_OTHER_TEXT], call_id="call00000"),
]


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    hints: tuple[int, ...] = ()
    reasoning: Reasoning = "closed"
    images: tuple[Image, ...] = ()


class Prompter:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self.template = template
        longest_first = sorted(tokenizer.added, key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def prompt(self, chat: Chat, limit: int, with_hints: bool = True) -> Prompt:
        text = self._render(chat, chat.turns, chat.add_header, chat.continue_last)
        tokens = self._tokenizer.encode(text, limit=limit)
        hints = self._hints(chat, text, tokens) if with_hints and len(tokens) < limit else ()
        return Prompt(tokens, hints, self.template.reasoning(text))

    def _render(
        self, chat: Chat, turns: list[Turn], add_header: bool = True, continue_last: bool = False
    ) -> str:
        template = self.template
        tools, variables = template.disguise_special([chat.tools, chat.variables])
        messages = fit(turns, chat.tools, template)
        return template.render(messages, tools, variables, add_header, continue_last)

    def _hints(self, chat: Chat, text: str, tokens: list[int]) -> tuple[int, ...]:
        system = list(takewhile(lambda turn: turn.role == "system", chat.turns))
        futures = [[*system, _USER], chat.turns + _NEXT_TURN]
        if chat.tools:
            futures.append(chat.turns + _NEXT_STEP)
        ids = np.array(tokens, np.int32)
        hints = set()
        for turns in futures:
            try:
                shared = self._shared_tokens(text, ids, self._render(chat, turns))
            except TemplateRefusal:
                continue
            # One token short of the end, a checkpoint also serves the same prompt sent again.
            hints.add(min(shared, len(tokens) - 1))
        fewest = 1 if chat.images else _FEWEST_TOKENS  # an image is still one token here
        return tuple(sorted(hint for hint in hints if hint >= fewest))

    def _shared_tokens(self, text: str, ids: np.ndarray, other: str) -> int:
        """Texts that agree may still be cut differently near the point where they part."""
        parting = _shared_length(_code_points(text), _code_points(other))
        # No token spans an added token, so it is enough to tokenize from the last one on.
        start = before = 0
        if anchors := list(self._added.finditer(text, max(0, parting - _WINDOW_CHARS), parting)):
            anchor = anchors[-1]
            places = np.flatnonzero(ids == self._tokenizer.added[anchor[0]])
            earlier = text.count(anchor[0], 0, anchor.start())
            if earlier < len(places):
                start, before = anchor.start(), int(places[earlier])
        tail = self._tokenizer.encode(other[start : parting + _WINDOW_CHARS])
        return before + _shared_length(ids[before:], np.array(tail, np.int32))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length
