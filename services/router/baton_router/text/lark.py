"""Collects the lines of a grammar in llguidance's dialect of Lark.

Rules are in lower case and lexemes in capitals. The lexer is greedy and never backs up, so two
lexemes that may begin at one place must not both go on past the end of the shorter.
"""

import json

from baton_router.text import patterns
from baton_router.text.schema import Schema

ANY = f"/{patterns.ANY}/"
_MOST_CHARS = 2**22


class GrammarTooLarge(Exception):
    """Unions and references can make a grammar far larger than its schemas."""


class Lark:
    def __init__(self, added: dict[str, int]) -> None:
        self._added = added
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

    def marker(self, text: str) -> str:
        """llguidance never lets an added token stand for its characters."""
        return f"<[{self._added[text]}]>" if text in self._added else quote(text)

    def through(self, text: str, marker: str, guard: str = "") -> str:
        """The lexeme `text` and then a marker, which `text` must not hold."""
        if marker in self._added:
            return f"{self.lexeme(text + guard)} {self.marker(marker)}"
        return self.lexeme(f"({text} {quote(marker)}){guard}")

    def json(self, schema: Schema, lenient: bool) -> str:
        # Free white space would let a weak model pad a reply until the length limit.
        options = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
        options |= {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": options}))


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(text: str) -> str:
    return f"~({ANY} {quote(text)} {ANY})"
