"""Writes the llguidance grammar that holds a reply to a format or to tool calls.

The syntax is llguidance's dialect of Lark: rules in lower case, lexemes in capitals.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark

from baton_router.text.parser import END_THINK, THINK, Syntax
from baton_router.text.schema import Schema, branches, constants, detached, properties, rewritten

_MOST_CHARS = 2**22
_ANY = "/(?s:.*)/"
# Generators write 2**31 - 1 for "no limit", which llguidance would try to unroll.
_UNREACHABLE = 2**20
_UPPER_BOUNDS = ("maxLength", "maxItems", "maxProperties")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # which llguidance's patterns cannot
_CLOSED: Schema = {"additionalProperties": False}


class GrammarTooLarge(Exception):
    """Unions and references can make a grammar far larger than its schemas."""


@dataclass(frozen=True)
class ContentFormat:
    """What the content must be."""

    kind: Literal["json", "regex", "choice"]
    value: Any  # a schema, a pattern, or a list of strings
    lenient: bool = False  # skip the keywords of a schema that cannot be enforced


@dataclass(frozen=True)
class Grammar:
    lark: str
    after: int | None  # the token from which on it holds


def build(
    added: dict[str, int],
    syntax: Syntax | None,
    content_format: ContentFormat | None,
    must_call: bool = False,
    strict: frozenset[str] = frozenset(),
) -> Grammar:
    """`added` has the tokenizer's added tokens, and `strict` names the strict functions."""
    writer = _Writer(added)
    options = []
    if content_format and not must_call:
        options.append(writer.content_format(content_format))
    if syntax and syntax.functions:
        calls = writer.calls(syntax, strict, after_prose=not content_format and not must_call)
        options.append(calls)
    start = writer.rule(" | ".join(options))

    reasoning = syntax.reasoning if syntax else "closed"
    after = added.get(END_THINK) if reasoning == "open" else None
    gap = writer.lexeme(r"/\n{1,2}/") + "?"
    if after is not None:
        start = f"{gap} {start}"
    elif reasoning == "open":
        start = f"{writer.through(END_THINK)} {gap} {start}"
    elif reasoning == "optional":
        start = f"({writer.marker(THINK)} {writer.through(END_THINK)} {gap})? {start}"
    return Grammar("\n".join([f"start: {start}", *writer.lines]), after)


class _Writer:
    def __init__(self, added: dict[str, int]) -> None:
        self._added = added
        self._chars = 0
        self.lines: list[str] = []

    def rule(self, body: str, options: str = "") -> str:
        return self._define(f"r{len(self.lines)}", options, body)

    def lexeme(self, body: str) -> str:
        return self._define(f"L{len(self.lines)}", "", body)

    def _define(self, name: str, options: str, body: str) -> str:
        self.lines.append(f"{name}{options}: {body}")
        self._chars += len(self.lines[-1])
        if self._chars > _MOST_CHARS:
            raise GrammarTooLarge
        return name

    def marker(self, text: str) -> str:
        """llguidance never lets an added token stand for its characters."""
        return f"<[{self._added[text]}]>" if text in self._added else _quote(text)

    def without(self, text: str) -> str:
        return f"~({_ANY} {_quote(text)} {_ANY})"

    def through(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        if marker in self._added:
            return f"{self.lexeme(f'{_ANY} & {self.without(marker)}')} {self.marker(marker)}"
        return self.rule(self.lexeme(f"{_ANY} {_quote(marker)}"), "[lazy]")

    def json(self, schema: Schema, lenient: bool) -> str:
        # Free white space would let a weak model pad a reply until the length limit.
        options = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
        options |= {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule(
            "%json " + json.dumps(_enforceable(schema, lenient) | {"x-guidance": options})
        )

    def content_format(self, content_format: ContentFormat) -> str:
        if content_format.kind == "json":
            return self.json(content_format.value, content_format.lenient)
        if content_format.kind == "regex":
            return self.lexeme(f"/{regex_to_lark(content_format.value, 'dw')}/")
        return self.lexeme(" | ".join(map(_quote, content_format.value)))

    def calls(self, syntax: Syntax, strict: frozenset[str], after_prose: bool) -> str:
        calls = syntax.calls
        bodies = []
        for name, schema in syntax.functions.items():
            lenient = name not in strict
            if calls.arguments_key is None:
                bodies.append(self._xml_call(name, schema, lenient))
            else:
                head = f'{{"name": {_quote(name)}, "{calls.arguments_key}": '
                arguments = self.json(_as_arguments(schema), lenient)
                bodies.append(f'{_quote(head)} {arguments} "}}"')
        body = self.rule(" | ".join(bodies))

        if calls.bare:
            first = f"{self.marker(calls.opener)}? {body}"
            more = f' ("; " {body})*' if syntax.parallel else ""
            prose = f" | {self.lexeme('/[^{](?s:.*)/')}" if after_prose else ""
            return self.rule(first + more + prose)
        opener = self.marker(calls.opener)
        body = f'"\\n" {body} "\\n" {self.marker(calls.closer)}'
        more = f' ("\\n" {opener} {body})*' if syntax.parallel else ""
        if not after_prose:
            return self.rule(f"{opener} {body}{more}")
        prose = self.lexeme(f"{_ANY} & {self.without(calls.opener)}")
        return self.rule(f"{prose} | {self.through(calls.opener)} {body}{more}")

    def _xml_call(self, name: str, root: Schema, lenient: bool) -> str:
        forms = []
        for form in branches(root, root):
            schemas, required = properties(form)
            parts = [_quote(f"<function={name}>\n")]
            for key, schema in schemas.items():
                values = [self._xml_value(each, root, lenient) for each in branches(schema, root)]
                head = _quote(f"<parameter={key}>\n")
                parts.append(f"({head} ({' | '.join(values)})){'' if key in required else '?'}")
            forms.append(" ".join([*parts, '"</function>"']))
        return " | ".join(forms)

    def _xml_value(self, schema: Schema, root: Schema, lenient: bool) -> str:
        """A value with its closing tag. The lexer does not back up, so a string includes it."""
        end = _quote("\n</parameter>\n")
        if schema.get("type") == "boolean" and not constants(schema):
            return f"{self.lexeme('/[Tt]rue|[Ff]alse/')} {end}"
        if schema.get("type", "string") != "string":
            return f"{self.json(detached(schema, root), lenient)} {end}"
        if words := [_quote(word) for word in constants(schema) if isinstance(word, str)]:
            return self.lexeme(f"({' | '.join(words)}) {end}")
        schema = _enforceable(schema, lenient)
        least, most = schema.get("minLength"), schema.get("maxLength")
        bounds = f"{least if type(least) is int else 0},{most if type(most) is int else ''}"
        limits = [f"/(?s:.{{{bounds}}})/", self.without("</parameter>")]
        limits.append(self.without("\n</function>"))
        if isinstance(pattern := schema.get("pattern"), str):
            limits.append(_search(pattern))
        return self.lexeme(f"({' & '.join(limits)}) {end}")


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _search(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    before = "" if pattern.startswith("^") else _ANY
    after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else _ANY
    inner = pattern[0 if before else 1 : None if after else -1]
    return f"({before} /(?:{regex_to_lark(inner, 'dw')})/ {after})"


def _as_arguments(schema: Schema) -> Schema:
    """Arguments are an object, and a function takes no more than it names unless it says so."""
    closed = {} if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"} else _CLOSED
    return closed | schema | {"type": "object"}


def _enforceable(schema: Schema, lenient: bool) -> Schema:
    def keep(key: str, value: Any) -> bool:
        if key == "pattern" and isinstance(value, str):
            return not (lenient and _LOOKS_AROUND.search(value))
        return not (
            key in _UPPER_BOUNDS and isinstance(value, int | float) and value > _UNREACHABLE
        )

    return rewritten(schema, lambda node: {k: v for k, v in node.items() if keep(k, v)})
