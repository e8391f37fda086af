"""Writes the grammar of one function's arguments in tags, which llguidance has none for."""

import json
from itertools import islice, product
from typing import Any

from baton_router.text.calls import BAR, XML_PARAMETERS, Parameters
from baton_router.text.dialect import Unenforceable
from baton_router.text.lark import ANY, GrammarTooLarge, Lark, quote, without
from baton_router.text.schema import (
    COMBINERS,
    MOST_STEPS,
    Branch,
    Schema,
    branches,
    constants,
    members,
    property_schemas,
    types,
)

# A rule's parameter has 64 bits: one for each named key that has come, and one for any other key.
_OTHER_BIT = 63
_MOST_KEY_KINDS = 64
_NO_LIMIT = 2**30
_END = quote(XML_PARAMETERS.value_end)
_ALL_TYPES = {"string", "number", "boolean", "null", "array", "object"}
_DATE = "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30"
_DATE += "|(?:0[13578]|1[02])-31)"
_TIME = r"(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:\.[0-9]+)?"
_TIME += "(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[0-9A-Za-z](?:[0-9A-Za-z-]*[0-9A-Za-z])?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[0-9A-Za-z_%+'-]+(?:\.[0-9A-Za-z_%+'-]+)*@{_LABEL}(?:\.{_LABEL})*",
}
# Qwen's template writes these in Python's spelling, and so the model does too.
_WORDS = [(True, "/[Tt]rue/"), (False, "/[Ff]alse/"), (None, "/null|None/")]


class XmlArguments:
    def __init__(
        self, lark: Lark, tags: Parameters, function: str, root: Schema, lenient: bool
    ) -> None:
        """`root` has been translated by a `Dialect`."""
        self._lark = lark
        self._tags = tags
        self._in_lines = tags is XML_PARAMETERS  # in which Python's words stand for JSON's too
        self._end = f"({' | '.join(map(lark.marker, tags.ends))})"
        self._function = function
        self._root = root
        self._lenient = lenient
        self._values: dict[str, str | None] = {}

    def rule(self) -> str:
        """From after the function's name, through the tag that ends the list."""
        lists = [rule for branch in self._branches(self._root) if (rule := self._list(branch))]
        if not lists:
            problem = f"a schema that no arguments fit, in the function `{self._function}`"
            self._refuse(problem, "Make it an object, and allow a value for each required key")
            lists = [self._list(({"additionalProperties": True},)) or ""]
        return self._lark.rule(*lists)

    def _refuse(self, problem: str, way_out: str) -> None:
        if not self._lenient:
            raise Unenforceable(problem, way_out, can_be_skipped=True)

    def _branches(self, schema: Any) -> list[Branch]:
        found = branches(schema, self._root)
        self._lark.spend(16 * (MOST_STEPS if found is None else sum(map(len, found))))
        if found is None and not self._lenient:
            raise GrammarTooLarge
        return [({"additionalProperties": True},)] if found is None else found

    def _list(self, branch: Branch) -> str | None:
        """None if no arguments fit the branch."""
        if "object" not in (types(branch) or {"object"}):
            return None
        required = dict.fromkeys(key for each in branch for key in each.get("required", []))
        keys = dict.fromkeys(key for each in branch for key in members(each, "properties"))
        named = {}
        for key in keys | required:
            if value := self._value(property_schemas(branch, key)):
                before, after = self._tags.key
                named[key] = f"{self._lark.marker(before, key, after)} {value}"
            elif key in required:
                return None
        others = self._others(branch, list(keys | required))
        least = max((each.get("minProperties", 0) for each in branch), default=0)
        most = min((each.get("maxProperties", _NO_LIMIT) for each in branch), default=_NO_LIMIT)
        can_count = len(named) < _OTHER_BIT and len(required) <= most
        can_count &= least <= min(most, len(named) + bool(others))
        if not can_count and (least > len(required) or most < _NO_LIMIT):
            problem = f"a limit on the number of arguments of the function `{self._function}`"
            self._refuse(problem, "Remove `minProperties` and `maxProperties`")
        if len(named) >= _OTHER_BIT:
            parts = [f"({text}){'' if key in required else '?'}" for key, text in named.items()]
            parts += [f"({' | '.join(others)})*"] if others else []
            return self._lark.rule(" ".join([*parts, self._end]))
        limits = (least, most) if can_count else (0, _NO_LIMIT)
        return self._any_order(named, list(required), others, *limits)

    def _any_order(
        self,
        named: dict[str, str],
        required: list[str],
        others: list[str],
        least: int,
        most: int,
    ) -> str:
        """In a fixed order, a model that begins with a later key would lose the earlier ones."""
        name, count = self._lark.name(), len(required)
        # An optional key must leave room for the required ones.
        room = f"bit_count_lt([{count}:64], {most - count})" if most < 64 else "true"
        whole = f"is_ones([0:{count}])" if count else "true"
        options = [f"{self._end} %if and({whole}, bit_count_ge(_, {least}))"]
        for bit, key in enumerate(dict.fromkeys([*required, *named])):
            condition = f"bit_clear({bit})" if bit < count else f"and(bit_clear({bit}), {room})"
            options.append(f"{named[key]} {name}::set_bit({bit}) %if {condition}")
        # Other keys share a bit, so under a limit there can be only one of them.
        other_if = "true" if most == _NO_LIMIT else f"bit_clear({_OTHER_BIT})"
        for text in others:
            options.append(f"{text} {name}::set_bit({_OTHER_BIT}) %if and({other_if}, {room})")
        self._lark.define(f"{name}::_", " | ".join(options))
        return f"{name}::0x0"

    def _others(self, branch: Branch, names: list[str]) -> list[str]:
        """A parameter for each kind of key that is not named, if the schema asks for such keys."""
        if not takes_other_keys(branch):
            return []
        kinds = []  # for each schema: what a key must match, and the schema of its value
        for schema in branch:
            patterns = {f"/{p[1:-1]}/" if p else ANY: value for p, value in _patterns(schema)}
            own = [([p, *(f"~{q}" for q in patterns if q != p)], patterns[p]) for p in patterns]
            own.append(([f"~{p}" for p in patterns], schema.get("additionalProperties", True)))
            kinds.append([kind for kind in own if kind[1] is not False])
        others = []
        for kind in islice(product(*kinds), _MOST_KEY_KINDS):
            limits = [rf'/[^<>\n"{BAR}]+/' if self._tags.before_text else r"/[^<>\n]+/"]
            limits += [limit for own, _ in kind for limit in own]
            limits += [f"~({' | '.join(map(quote, names))})"] if names else []
            if value := self._value([schema for _, schema in kind]):
                before, after = self._tags.key
                head = self._lark.around(before, f"({' & '.join(limits)})", after)
                others.append(f"{head} {value}")
        return others

    def _value(self, schemas: list[Any]) -> str | None:
        """A value with its closing tag, or None if no value fits all the schemas."""
        key = json.dumps(schemas)
        if key not in self._values:
            lark, tags = self._lark, self._tags
            options, values = [], []
            for branch in self._branches({"allOf": schemas}):
                if (allowed := types(branch)) is None:
                    # Where no tag says that a value is text, any text covers JSON too.
                    allowed = _ALL_TYPES if tags.before_json else {"string"}
                if "string" in allowed:
                    options += self._text(branch)
                if self._in_lines:
                    options += self._words(branch, allowed)
                    allowed = allowed - {"boolean", "null"}
                if rest := sorted(allowed - {"string"}):
                    plain = [{k: each[k] for k in each if k not in COMBINERS} for each in branch]
                    values.append({"allOf": [*plain, {"type": rest}]})
            if values:
                schema = {"anyOf": values}
                if '"$ref"' in json.dumps(values):
                    schema["$defs"] = self._root.get("$defs", {})
                value = lark.json(schema, self._lenient)
                options.append(
                    f"{lark.marker(tags.before_json)} {value} {lark.marker(tags.value_end)}"
                )
            self._values[key] = lark.rule(*options) if options else None
        return self._values[key]

    def _words(self, branch: Branch, allowed: set[str]) -> list[str]:
        lists = [values for schema in branch if (values := constants(schema)) is not None]
        return [
            self._lark.lexeme(f"{spelling} {_END}")
            for word, spelling in _WORDS
            if ("null" if word is None else "boolean") in allowed
            and all(any(value is word for value in values) for values in lists)
        ]

    def _text(self, branch: Branch) -> list[str]:
        """A string with its closing tag, unless none fits."""
        lark, tags = self._lark, self._tags
        lists = [values for schema in branch if (values := constants(schema)) is not None]
        limits = []
        for values in lists:
            limits.append(f"({' | '.join(quote(v) for v in values if isinstance(v, str))})")
        for schema in branch:
            if schema.keys() & {"minLength", "maxLength"}:
                least, most = schema.get("minLength", 0), schema.get("maxLength")
                if most is not None and least > most:
                    return []
                limits.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
            if "pattern" in schema:
                limits.append(f"/{schema['pattern'][1:-1]}/")
            if schema.get("format") in _FORMATS:
                limits.append(f"/{_FORMATS[schema['format']]}/")
        if not self._in_lines:
            text = lark.lexeme(" & ".join([*(limits or [ANY]), without(*tags.reserved)]))
            return [lark.around(tags.before_text, text, tags.value_end)]
        text, lone_end = lark.lexeme(" & ".join(limits) or ANY), quote(tags.value_end[1:])
        # An empty value may do without its line. No value goes on after a line that is the tag.
        closed = f'({text} {_END} | ({text} & "") {lone_end})'
        # With `.+` for the bytes after it, llguidance would search all of a `maxLength` for a way
        # to go on that is not UTF-8, and give up.
        return [lark.lexeme(f'{closed} & ~(({ANY} {_END} | {lone_end}) (~""))')]


def takes_other_keys(branch: Branch) -> bool:
    """A function takes only the keys that it names, unless it says so or is a plain `object`."""
    if any(each.get("additionalProperties", False) is not False for each in branch):
        return True
    if any(_patterns(each) for each in branch):
        return True
    return any("type" in each for each in branch) and not any("properties" in e for e in branch)


def _patterns(schema: Schema) -> list[tuple[str, Any]]:
    return list(members(schema, "patternProperties").items())
