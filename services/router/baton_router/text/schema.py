"""Reads from a JSON schema what a value may be. A schema that makes no sense allows anything."""

from typing import Any

Schema = dict[str, Any]

_MOST_BRANCHES = 1024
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
            pending += [node | {"type": name} for name in reversed(node["type"])]
        elif "type" not in node and (values := constants(node)):
            pending.append(node | {"type": list(dict.fromkeys(map(type_of, values)))})
        else:
            found.append(node)
    return [{}]


def constants(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def properties(schema: Schema) -> tuple[dict[str, Any], list[Any]]:
    """The properties of an object, and the names of the required ones."""
    named: dict[str, Any] = {}
    required: list[Any] = []
    options = branches(schema, schema)
    for option in options:
        if isinstance(option.get("properties"), dict):
            named |= option["properties"]
    if len(options) == 1 and isinstance(options[0].get("required"), list):
        required = options[0]["required"]
    return named, required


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
    return siblings | (inner if isinstance(inner, dict) else {})


def _follow(reference: str, root: Schema) -> Any:
    node: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node
