"""Reads from a JSON schema what a value may be. A schema that makes no sense allows anything."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Branch = tuple[Schema, ...]  # one alternative of a schema: all of these hold

COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
MOST_STEPS = 4096  # references may form a loop, and unions multiply
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Schemas that were written by hand also have Python's and JavaScript's names.
_TYPES = {name: name for name in _TYPE_NAMES.values()}
_TYPES |= {kind.__name__: name for kind, name in _TYPE_NAMES.items()}
_TYPES |= {"double": "number", "bigint": "integer", "tuple": "array"}
_HINTS = {"properties": "object", "additionalProperties": "object", "items": "array"}


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def stated_types(schema: Schema) -> list[str] | None:
    """None if it states none, or one that is not known, such as `any`."""
    stated = schema.get("type")
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    known = all(name in _TYPES for name in names)
    return list(dict.fromkeys(_TYPES[name] for name in names)) if names and known else None


def constants(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def types(branch: Branch) -> set[str] | None:
    """None if the branch says nothing of its type. With `number` comes `integer`."""
    found = None
    for schema in branch:
        values = constants(schema)
        for names in stated_types(schema), None if values is None else list(map(type_of, values)):
            if names is not None:
                own = {*names, "integer"} if "number" in names else set(names)
                found = own if found is None else found & own
    if found is None:
        return {_HINTS[key] for schema in branch for key in _HINTS if key in schema} or None
    return found


def branches(schema: Any, root: Schema) -> list[Branch] | None:
    """The alternatives of a schema, past references and unions. None if there are too many."""
    found: list[Branch] = []
    # What holds so far, and what is still to be read, in which a tuple is a union.
    pending: list[tuple[Branch, list[Any]]] = [((), [schema])]
    steps = 0
    while pending:
        known, unread = pending.pop()
        node = unread[0] if unread else None
        steps += len(node) * (len(known) + len(unread)) if isinstance(node, tuple) else 1
        if steps + len(unread) > MOST_STEPS:
            return None
        if not unread:
            found.append(known)
        elif isinstance(node, tuple):
            pending += [(known, [option, *unread[1:]]) for option in reversed(node)]
        elif isinstance(node, dict) and node.get("nullable") is True:
            pending.append((known, [(node | {"nullable": False}, {"type": "null"}), *unread[1:]]))
        elif isinstance(node, dict):
            pending.append(((*known, node), _inner(node, root) + unread[1:]))
        elif node is not False:
            pending.append((known, unread[1:]))
    return found


def _inner(schema: Schema, root: Schema) -> list[Any]:
    inner = [follow(schema["$ref"], root)] if isinstance(schema.get("$ref"), str) else []
    for key in "allOf", "anyOf", "oneOf":
        if isinstance(options := schema.get(key), list) and options:
            inner += options if key == "allOf" else [tuple(options)]
    return inner


def pointer(reference: str) -> list[str]:
    steps = unquote(reference.partition("#")[2]).split("/")[1:]
    return [step.replace("~1", "/").replace("~0", "~") for step in steps]


def follow(reference: str, root: Any) -> Any:
    """What a reference such as `#/$defs/place` leads to, or None."""
    node = root if reference == "#" or reference.startswith("#/") else None
    for step in pointer(reference):
        if isinstance(node, list) and step.isdecimal() and len(step) < 10:
            node = node[int(step)] if int(step) < len(node) else None
        else:
            node = node.get(step) if isinstance(node, dict) else None
    return node


def members(schema: Schema, key: str) -> Schema:
    """Its `properties` or its `patternProperties`."""
    return schema[key] if isinstance(schema.get(key), dict) else {}


def property_schemas(branch: Branch, key: str) -> list[Any]:
    """All that a branch of an object asks of one key. A client's patterns are not run here."""
    found = []
    for schema in branch:
        other = schema.get("additionalProperties", True)
        if patterns := members(schema, "patternProperties"):
            other = {"anyOf": [*patterns.values(), schema.get("additionalProperties", False)]}
        found.append(members(schema, "properties").get(key, other))
    return found


class Arguments:
    """What a function's schema says of its arguments, for a parser."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._branches = branches(root, root) or []

    def names(self) -> set[str]:
        schemas = {id(schema): schema for branch in self._branches for schema in branch}
        return {key for schema in schemas.values() for key in members(schema, "properties")}

    def types(self, key: str) -> set[str] | None:
        """None if any will do. A branch that is silent on the key has no say."""
        asked = (property_schemas(branch, key) for branch in self._branches)
        asked_by = [[each for each in schemas if not isinstance(each, bool)] for schemas in asked]
        options = [{"allOf": schemas} for schemas in asked_by if any(schemas)]
        found: set[str] = set()
        for branch in branches({"anyOf": options}, self._root) or []:
            if (own := types(branch)) is None:
                return None
            found |= own
        return found or None


def depth(value: Any) -> int:
    """How deeply a JSON value nests objects and arrays."""
    levels, nodes = 0, [value]
    while nodes := [node for node in nodes if isinstance(node, dict | list)]:
        levels += 1
        nodes = [item for node in nodes for item in _items(node)]
    return levels


def _items(node: Schema | list[Any]) -> Any:
    return node.values() if isinstance(node, dict) else node
