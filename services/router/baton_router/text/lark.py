"""Collects the lines of a grammar in llguidance's dialect of Lark.

Rules are in lower case and lexemes in capitals. The lexer is greedy and never backs up, so two
lexemes that may begin at one place must not both go on past the end of the shorter.
"""

import json
import re

from baton_router.text import patterns
from baton_router.text.schema import Schema

ANY = f"/{patterns.ANY}/"
_MOST_CHARS = 2**22


class GrammarTooLarge(Exception):
    """Unions and references can make a grammar far larger than its schemas."""


class Lark:
    def __init__(self, added: dict[str, int]) -> None:
        """`added` has the markup that is added tokens."""
        self._added = added
        self._split = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})").split
        self._chars = self._count = 0
        self._lexemes: dict[str, str] = {}
        self.lines: list[str] = []

    def name(self) -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        self.spend(len(self.lines[-1]))
        return name

    def spend(self, chars: int) -> None:
        """Counts towards the size limit. So may work that writes little."""
        self._chars += chars
        if self._chars > _MOST_CHARS:
            raise GrammarTooLarge

    def rule(self, *options: str) -> str:
        return self.define(self.name(), " | ".join(options))

    def lexeme(self, body: str) -> str:
        if body not in self._lexemes:
            self._lexemes[body] = self.define(f"L{len(self._lexemes)}", body)
        return self._lexemes[body]

    def marker(self, before: str, name: str = "", after: str = "") -> str:
        """Markup, which may stand around a `name` that is only characters."""
        (*head, lead), (trail, *tail) = self._split(before), self._split(after)
        text = lead + name + trail
        return self._joined(head, quote(text) if text else "", tail)

    def around(self, before: str, text: str, after: str, guard: str = "") -> str:
        """The lexeme `text` in markup, which `text` must not hold.

        Markup up to its nearest added tokens is part of the lexeme, since that would run into it.
        """
        (*head, lead), (trail, *tail) = self._split(before), self._split(after)
        parts = [quote(lead)] * bool(lead) + [text] + [quote(trail)] * bool(trail)
        return self._joined(head, self.lexeme(f"({' '.join(parts)}){guard}"), tail)

    def _joined(self, head: list[str], middle: str, tail: list[str]) -> str:
        """llguidance never lets an added token stand for its characters."""

        def spelled(pieces: list[str]) -> list[str]:
            return [f"<[{self._added[p]}]>" if p in self._added else quote(p) for p in pieces if p]

        return " ".join(filter(None, [*spelled(head), middle, *spelled(tail)]))

    def json(self, schema: Schema, lenient: bool) -> str:
        # Free white space would let a weak model pad a reply until the length limit.
        options = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
        options |= {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}))


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(*texts: str) -> str:
    # Any bytes may follow. With `ANY` there, llguidance would search all of a `maxLength` for a way
    # to go on that is not UTF-8, and give up.
    return f'~({ANY} ({" | ".join(map(quote, texts))}) (~"")?)'
