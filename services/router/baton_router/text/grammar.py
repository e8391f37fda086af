"""Writes the llguidance grammar that holds a reply to a format or to tool calls.

It holds from the first token on. The reasoning is free, but a reply that owes a call or a format
cannot end in it, and a call that is written there is held to its schema like any other.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from baton_router.text.calls import DSML, KIMI_ARGUMENTS, KIMI_CALL, KIMI_CALL_END
from baton_router.text.dialect import Dialect, Unenforceable
from baton_router.text.lark import ANY, Lark, quote, without
from baton_router.text.parser import END_THINK, THINK, Syntax
from baton_router.text.schema import COMBINERS, Schema
from baton_router.text.xml_grammar import XmlArguments, takes_other_keys

_IS_LARK = re.compile(r"^[ \t]*(?:%llguidance|start[ \t]*:)", re.MULTILINE)
# Converting GBNF takes time in the product of the two: about a second at these.
_MOST_GBNF_RULES, _MOST_GBNF_CHARS = 500, 2**15
_FUNCTION = '"<function="'
_AROUND_NAME = {"xml": ("", ">\n"), "glm": ("", ""), "dsml": (f'\n<{DSML}invoke name="', '">')}
_BLANK_LINE = r"/\n{0,2}/"
_SPACE = r"/[\s\x1c-\x1f]*/"  # as Python has it


@dataclass(frozen=True)
class ContentFormat:
    """What the content must be."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a schema, a pattern, a list of strings, or a grammar in GBNF or Lark
    lenient: bool = False  # skip the keywords of a schema that cannot be enforced


@dataclass(frozen=True)
class Grammar:
    lark: str
    dialect: Dialect  # which explains an error in compiling it


def build(
    added: dict[str, int],
    syntax: Syntax | None,
    content_format: ContentFormat | None,
    must_call: bool = False,
    strict: frozenset[str] = frozenset(),
) -> Grammar:
    """`added` has the tokenizer's added tokens, and `strict` names the strict functions."""
    dialect, syntax = Dialect(), syntax or Syntax()
    markup = THINK, END_THINK, *syntax.calls.tokens
    lark = Lark({text: added[text] for text in markup if text in added})
    is_free = not content_format and not must_call
    calls = _Calls(lark, dialect, syntax, strict) if syntax.functions else None
    options = [calls.after_prose() if is_free else calls.alone()] if calls else []
    if content_format and not must_call:
        options.append(_content(lark, dialect, content_format))
    start = lark.rule(*options)

    # Offered a way around its format, a model that does not reason would take it.
    if syntax.reasoning != "closed" and (is_free or syntax.reasoning != "unlikely"):
        answer = lark.lexeme(r"/\n{1,2}/") + f"? {start}"

        def endings(text: str, guard: str) -> list[str]:
            closed = f"{lark.around('', text, END_THINK, guard)} {answer}"
            return [closed, lark.lexeme(text + guard)] if is_free else [closed]

        text = lark.lexeme(f"{ANY} & {without(END_THINK)}")
        if calls and not syntax.calls.bare:
            reasoning = calls.in_reasoning(text, endings)
        else:
            reasoning = lark.rule(*endings(text, ""))
        is_open = syntax.reasoning == "open"
        start = reasoning if is_open else f"{lark.marker(THINK)} {reasoning} | {start}"
    # Where only one text can follow, llguidance allows only one way to cut it into tokens. A model
    # that calls of its own accord keeps its own tokens, as it would with no strict tool.
    head = ['%llguidance {"no_forcing": true}'] * is_free
    return Grammar("\n".join([*head, f"start: {start}", *lark.lines]), dialect)


def _content(lark: Lark, dialect: Dialect, form: ContentFormat) -> str:
    if form.kind == "json":
        return lark.json(dialect.translate(form.value, form.lenient), form.lenient)
    if form.kind == "regex":
        return lark.lexeme(f"/{regex_to_lark(form.value, 'dw')}/")
    if form.kind == "grammar":
        return lark.rule(f"%lark {{\n{_as_lark(form.value)}\n}}")
    return lark.lexeme(" | ".join(map(quote, form.value)))


def _as_lark(text: str) -> str:
    if _IS_LARK.search(text):
        return text
    if text.count("::=") > _MOST_GBNF_RULES or len(text) > _MOST_GBNF_CHARS:
        problem = f"GBNF may have {_MOST_GBNF_RULES} rules and {_MOST_GBNF_CHARS} characters"
        raise Unenforceable(problem, "Write it in Lark")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the converter raises a bare Exception
        problem = f"it is not valid GBNF: {' '.join(str(error).split())[:200]}"
        raise Unenforceable(problem, "Begin with `root ::=`, or in Lark with `start:`") from None


class _Calls:
    """Wherever the parser would read a call, these rules allow only a valid one."""

    def __init__(self, lark: Lark, dialect: Dialect, syntax: Syntax, strict: frozenset[str]):
        self._lark, self._syntax = lark, syntax
        calls = syntax.calls
        self._is_xml = calls.style == "xml"
        bodies = [
            self._call(name, dialect.translate(given, name not in strict, name), name not in strict)
            for name, given in syntax.functions.items()
        ]
        self._body = body = lark.rule(*bodies)
        self._opener, closer = lark.marker(calls.opener), lark.marker(calls.closer)
        if calls.style in ("kimi", "dsml"):
            closer = lark.marker("\n" * (calls.style == "dsml") + calls.closer)
            self._opened, more = f"{body}{'+' * syntax.parallel} {closer}", ""
        elif calls.style == "glm":
            self._opened, more = body, f"{self._opener} {body}"
        else:
            self._closed = f'{body} "\\n" {closer}'
            self._opened = '"\\n" ' + f"{_FUNCTION} " * self._is_xml + self._closed
            more = f'"; " {body}' if calls.bare else f'"\\n" {self._opener} {self._opened}'
        self._more = f" ({more})*" if syntax.parallel and more else ""
        if self._is_xml:
            # Nemotron ends its last call with a newline too, which must not force one more.
            self._more += ' "\\n"?'

    def _call(self, name: str, schema: Schema, lenient: bool) -> str:
        """In Qwen's XML and GLM's, from the function's name on."""
        lark, calls = self._lark, self._syntax.calls
        if calls.parameters:
            arguments = XmlArguments(lark, calls.parameters, name, schema, lenient).rule()
            before, after = _AROUND_NAME[calls.style]
            return f"{lark.marker(before, name, after)} {arguments}"
        arguments = lark.json(_as_arguments(schema), lenient)
        if calls.style == "kimi":
            # Any number will do. The one that is due would make a new grammar at each step.
            id = quote(f"functions.{name}:") + " /[0-9]{1,6}/"
            head = lark.around(KIMI_CALL, id, KIMI_ARGUMENTS)
            return f"{head} {arguments} {lark.marker(KIMI_CALL_END)}"
        head = f'{{"name": {quote(name)}, "{"parameters" if calls.bare else "arguments"}": '
        return f'{quote(head)} {arguments} "}}"'

    def alone(self) -> str:
        calls = self._syntax.calls
        if calls.bare:
            return f"{self._opener}? {self._body}{self._more}"
        if calls.style == "dsml":  # a blank line comes first, even where no text does
            return f"{self._lark.around('', _BLANK_LINE, calls.opener)} {self._opened}"
        return f"{self._opener} {self._opened}{self._more}"

    def after_prose(self) -> str:
        lark = self._lark
        if self._syntax.calls.bare:
            return lark.rule(self.alone(), lark.lexeme("/[^{](?s:.*)/"))
        text = ANY
        if self._syntax.reasoning in ("optional", "unlikely"):  # that would begin the reasoning
            text += f" & ~({_SPACE} {quote(THINK)} {ANY})"
        start = lark.name()
        self._prose(start, text, lambda text, guard: [lark.lexeme(text + guard)], self._more)
        return start

    def in_reasoning(self, text: str, endings: Callable[[str, str], list[str]]) -> str:
        """After a call the reply may end. If the reasoning goes on instead, it was a draft."""
        start = self._lark.name()
        # In these a call begins with a line of its own, which tells it from a mention of the tag.
        may_mention = self._syntax.calls.style in ("xml", "json")
        self._prose(start, text, endings, f" {start}?", may_mention)
        return start

    def _prose(
        self,
        start: str,
        text: str,
        endings: Callable[[str, str], list[str]],
        after_call: str,
        may_mention: bool = False,
    ) -> None:
        """Defines `start` as text up to a call, or up to one of the `endings`.

        The text begins anew after a tag that led to no call. There a guard keeps it from matching
        what would have been one.
        """
        lark, opener = self._lark, self._syntax.calls.opener
        text += f" & {without(*self._syntax.calls.reserved)}"
        if self._is_xml:
            text += f' & ~(({ANY} "\\n" | {_SPACE}) {_FUNCTION} {ANY})'
        text = lark.lexeme(text)
        guards, tagged, untagged = {start: ""}, [self._opened + after_call], lark.name()
        if may_mention:
            tagged.append(lark.name())
            guards[tagged[-1]] = f' & ~("\\n" {ANY})'
        if self._is_xml:
            names = lark.lexeme(" | ".join(map(quote, self._syntax.functions)))
            guards[undeclared := lark.name()] = f' & ~({names} ">\\n" {ANY})'
            lark.define(untagged, f"{self._closed}{after_call} | {undeclared}")
        after_opener = lark.rule(*tagged)
        for name, guard in guards.items():
            options = endings(text, guard)
            options.append(f"{lark.around('', text, opener, guard)} {after_opener}")
            if self._is_xml:
                lead = f'{text} "\\n"' if guard else f'({text} "\\n" | {_SPACE})'
                options.append(f"{lark.lexeme(f'({lead} {_FUNCTION}){guard}')} {untagged}")
            lark.define(name, " | ".join(options))


def _as_arguments(schema: Schema) -> Schema:
    is_open = schema.keys() & COMBINERS or takes_other_keys((schema,))
    return ({} if is_open else {"additionalProperties": False}) | schema | {"type": "object"}
