"""Translates a schema's `pattern` from JavaScript's regular expressions to llguidance's.

Those are Rust's, in which `[` and `&&` mean something inside a class, a lone `{` is an error, and
an anchor can stand only at either end. Spellings of Python and Rust that JavaScript lacks pass too.
"""

import re
from dataclasses import dataclass

import regex  # type: ignore[import-untyped]

ANY = "(?s:.*)"
_DEEPEST = 40
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]"}
_CLASSES |= {"s": r"\s", "S": r"\S"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_ANCHORS = {"^": "^", "\\A": "^", "$": "$", "\\z": "$", "\\Z": "$"}
_ATOM = re.compile(
    r"\\(?:(?P<property>[pP](?:\{[\w= -]{1,64}\}|[A-Z]))|[ux]\{(?P<braced>[0-9a-fA-F]{1,6})\}"
    r"|(?P<pair>u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
    r"|(?P<code>u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})|c(?P<control>[A-Za-z])|(?P<escaped>.))|[^\\]",
    re.DOTALL,
)
_ANCHOR = re.compile("|".join(map(re.escape, _ANCHORS)))
_GROUP = re.compile(r"\((?:\?P?<\w+>|\?([is]*):|(?!\?))")
_FLAGS = re.compile(r"\(\?([is]+)\)")
_REPEAT = re.compile(r"([*+?]|\{[0-9]+(?:,[0-9]*)?\})\??")
_NAMED_CLASS = re.compile(r"\[:[a-z]+:\]")
_BEYOND = re.compile(r"\(\?<?[=!]|\\[1-9bB]|\\k<")


class Untranslatable(Exception):
    """Its text completes "The pattern ..."."""


@dataclass
class _Group:
    flags: str
    options: list[list["str | _Group"]]
    repeat: str = ""


def translate(pattern: str) -> str:
    """An expression without anchors, for the whole of each string that the pattern is found in."""
    reader = _Reader(pattern)
    flags = reader.take(_FLAGS)
    group = _Group(flags[1] if flags else "", reader.options(0))
    if reader.at < len(pattern):
        raise Untranslatable("closes a group that it never opened")
    return _written(group, ANY, ANY)


def _written(group: _Group, before: str | None, after: str | None) -> str:
    """`before` and `after` go where no anchor is. They are None away from the string's ends."""
    if group.repeat:
        once = _written(_Group(group.flags, group.options), None, None)
        return f"{before or ''}{once}{group.repeat}{after or ''}"
    options = []
    for items in group.options:
        start, end = before, after
        while items[:1] == ["^"] and start is not None:
            items, start = items[1:], ""
        while items[-1:] == ["$"] and end is not None:
            items, end = items[:-1], ""
        if "^" in items or "$" in items:
            raise Untranslatable("has an anchor in its middle")
        parts = []
        for index, item in enumerate(items or [""], 1):
            edges = start if index == 1 else None, end if index >= len(items) else None
            if isinstance(item, _Group):
                parts.append(_written(item, *edges))
            else:
                parts.append(f"{edges[0] or ''}{item}{edges[1] or ''}")
        options.append("".join(parts))
    return f"(?{group.flags}:{'|'.join(options)})"


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.at = 0

    def take(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        match = expression.match(self._pattern, self.at)
        self.at = match.end() if match else self.at
        return match

    def _skip(self, text: str) -> bool:
        found = self._pattern.startswith(text, self.at)
        self.at += found * len(text)
        return found

    def options(self, depth: int) -> list[list[str | _Group]]:
        if depth > _DEEPEST:
            raise Untranslatable("is nested too deeply")
        options: list[list[str | _Group]] = [[]]
        while self._pattern[self.at : self.at + 1] not in ("", ")"):
            if self._skip("|"):
                options.append([])
            elif anchor := self.take(_ANCHOR):
                options[-1].append(_ANCHORS[anchor[0]])
            else:
                options[-1].append(self._repeated(depth))
        return options

    def _repeated(self, depth: int) -> str | _Group:
        item: str | _Group
        if beyond := self.take(_BEYOND):
            raise Untranslatable(f"looks ahead or back, with `{beyond[0]}`")
        if head := self.take(_GROUP):
            item = _Group(head[1] or "", self.options(depth + 1))
            if not self._skip(")"):
                raise Untranslatable("leaves a group open")
        elif self._skip("(") or self.take(_REPEAT):
            raise Untranslatable(f"cannot be read at character {self.at}")
        elif self._skip("["):
            item = self._class()
        else:
            item = "." if self._skip(".") else _spelled(self._atom())
        # Whether a repeat is lazy makes no difference to which strings match.
        repeat = match[1] if (match := self.take(_REPEAT)) else ""
        return item + repeat if isinstance(item, str) else _Group(item.flags, item.options, repeat)

    def _class(self) -> str:
        negated, parts = self._skip("^"), []
        while not self._skip("]"):
            first = named[0] if (named := self.take(_NAMED_CLASS)) else self._atom()
            parts.append(_spelled(first))
            if not self._pattern.startswith("-]", self.at) and self._skip("-"):
                last = self._atom()
                is_range = len(first) == len(last) == 1
                if is_range and first > last:
                    raise Untranslatable("has a range that runs backwards")
                parts += ["-" if is_range else _spelled("-"), _spelled(last)]
        if not parts:
            return "(?s:.)" if negated else r"[^\s\S]"
        return f"[{'^' * negated}{''.join(parts)}]"

    def _atom(self) -> str:
        """One character, or else a class in Rust's spelling."""
        if not (atom := self.take(_ATOM)):
            raise Untranslatable("ends too early")
        if atom["property"]:
            try:
                regex.compile(atom[0])
            except regex.error:
                raise Untranslatable(f"has the unknown class `{atom[0]}`") from None
            return atom[0]
        if atom["pair"]:
            return bytes.fromhex(atom[0].replace("\\u", "")).decode("utf-16-be")
        if digits := atom["braced"] or (atom["code"] or "")[1:]:
            if 0xD800 <= (code := int(digits, 16)) < 0xE000 or code > 0x10FFFF:
                raise Untranslatable(f"has `{atom[0]}`, which is no character")
            return chr(code)
        if atom["control"]:
            return chr(ord(atom["control"]) % 32)
        if char := atom["escaped"]:
            return _CLASSES.get(char) or _CONTROLS.get(char, char)
        return atom[0]


def _spelled(atom: str) -> str:
    return atom if len(atom) > 1 or atom.isalnum() else f"\\x{{{ord(atom):x}}}"
