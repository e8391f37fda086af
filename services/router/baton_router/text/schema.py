"""Reads from a JSON schema what a value may be. A schema that makes no sense allows anything."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_MOST_BRANCHES = 256
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives of a schema, past references and unions. Each has one `type` or none."""
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_BRANCHES):  # references may form a loop
        if not pending:
            return found
        node = pending.pop()
        if not isinstance(node, dict):
            found.append({})
        elif isinstance(node.get("$ref"), str):
            pending.append(_merged(node, "$ref", _follow(node["$ref"], root)))
        elif key := _union_key(node):
            pending += [_merged(node, key, option) for option in reversed(node[key])]
        elif isinstance(node.get("type"), list):
            pending += [node | {"type": name} for name in reversed(node["type"] or [None])]
        elif "type" not in node and (values := constants(node)):
            pending.append(node | {"type": list(dict.fromkeys(map(type_of, values)))})
        else:
            found.append(node)
    return [{}]


def constants(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def properties(form: Schema) -> tuple[dict[str, Any], list[str]]:
    """The properties of one branch of an object's schema, and the names of the required ones."""
    named, listed = form.get("properties"), form.get("required")
    named = named if isinstance(named, dict) else {}
    required = [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []
    return named | {key: {} for key in required if key not in named}, required


def rewritten(value: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with `change` applied to every object in it."""
    if isinstance(value, list):
        return [rewritten(item, change) for item in value]
    if isinstance(value, dict):
        return change({key: rewritten(item, change) for key, item in value.items()})
    return value


def detached(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""

    def redirect(node: Schema) -> Schema:
        if isinstance(target := node.get("$ref"), str) and target.startswith("#"):
            return node | {"$ref": "#/$defs/root" + target[1:]}
        return node

    own = rewritten(part, redirect)
    return own if own == part else own | {"$defs": {"root": rewritten(root, redirect)}}


def depth(value: Any) -> int:
    """How deeply a JSON value nests objects and arrays."""
    levels, nodes = 0, [value]
    while nodes := [node for node in nodes if isinstance(node, dict | list)]:
        levels += 1
        nodes = [item for node in nodes for item in _items(node)]
    return levels


def _items(node: Schema | list[Any]) -> Any:
    return node.values() if isinstance(node, dict) else node


def _union_key(schema: Schema) -> str | None:
    for key in "anyOf", "oneOf", "allOf":
        options = schema.get(key)
        if isinstance(options, list) and options and (key != "allOf" or len(options) == 1):
            return key
    return None


def _merged(schema: Schema, key: str, inner: Any) -> Schema:
    siblings = {name: value for name, value in schema.items() if name != key}
    if not isinstance(inner, dict):
        return siblings
    (outer, outer_required), (own, required) = properties(siblings), properties(inner)
    if not outer:
        return siblings | inner
    both = outer | {name: value for name, value in own.items() if value or name not in outer}
    return siblings | inner | {"properties": both, "required": outer_required + required}


def _follow(reference: str, root: Schema) -> Any:
    node: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node
