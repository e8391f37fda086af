"""Translates a client's JSON schema to the part of JSON Schema that llguidance enforces.

What is left over is skipped in a lenient schema, and refused by its place in a strict one.
"""

from typing import Any
from urllib.parse import urljoin

from baton_router.text import patterns
from baton_router.text.schema import COMBINERS, Schema, follow, pointer, stated_types

Path = tuple[str, ...]

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_NESTING = {*_ONE_SCHEMA, *_LISTS, "properties", "patternProperties", "unevaluatedProperties"}
_NESTING |= {"propertyNames", "not"}
# Generators write their language's largest number for "no limit", and llguidance would unroll it.
_UNREACHABLE_COUNT = 2**20
_UNREACHABLE_BOUND = 2**63 - 1
# To JSON Schema, any other format is only a note.
_FORMATS = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6"]
_FORMATS += ["uuid", "uri"]

_CHECK_IT = "Remove it and check the value in your own code"
_AS_UNION = "Write the cases as an `anyOf` of whole objects"
_WAYS_OUT = {
    "uniqueItems": "Use a plain array (in pydantic, a `list` in place of a `set`)",
    "contains": "Use `prefixItems` for the item that must be there",
    "not": "List what is allowed, with `enum` or `anyOf`",
    "if": _AS_UNION,
    "dependencies": _AS_UNION,
    "dependentRequired": _AS_UNION,
    "dependentSchemas": _AS_UNION,
    "propertyNames": "List the keys in `properties`, or use `patternProperties`",
    "unevaluatedProperties": "Merge the parts into one object with `additionalProperties`",
    "unevaluatedItems": "Use `items`",
    "$dynamicRef": "Use `$ref`",
    "$recursiveRef": "Use `$ref`",
}
# These fail only in some schemas, which shows when they are compiled. By words of the error.
_SUSPECTS = {
    "oneOf": ("oneOf", "Use `anyOf`, or give each option a required `const` of its own"),
    "min/maxProperties": ("minProperties", "Make all of `properties` required"),
    "patternProperty": ("patternProperties", "Use patterns that no key matches two of"),
    "Unsatisfiable": ("", "Allow at least one value"),
}


class Unenforceable(Exception):
    def __init__(self, problem: str, way_out: str, can_be_skipped: bool = False) -> None:
        super().__init__(f"{problem}. {way_out}")
        self.can_be_skipped = can_be_skipped  # by a lenient schema


class Dialect:
    """Translates the schemas of one grammar, and keeps the places that an error may point to."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def translate(self, root: Schema, lenient: bool, function: str = "") -> Schema:
        """All references in the result lead to its `$defs`."""
        return _Translation(root, lenient, function, self._places).result()

    def explain(self, error: str) -> Unenforceable:
        """For an error of llguidance's, which names no place."""
        problem = " ".join(error.rpartition("JSON schema: ")[2].split()).rstrip(".")
        for words, (keyword, way_out) in _SUSPECTS.items():
            if words in error:
                problem = problem.partition(". Enable")[0].partition(" while processing")[0]
                if places := self._places.get(keyword):
                    problem += f", at {' or '.join(places[:3])}" + " or later" * (len(places) > 3)
                return Unenforceable(problem, way_out, bool(keyword))
        return Unenforceable(problem, "Make it simpler")


class _Translation:
    def __init__(
        self, root: Schema, lenient: bool, function: str, places: dict[str, list[str]]
    ) -> None:
        self._root = root
        self._lenient = lenient
        self._function = function
        self._places = places
        self._names: dict[int, str] = {}  # in the result's `$defs`, by a target's identity
        self._targets: list[tuple[Any, Path]] = []
        self._ids: dict[str, tuple[Schema, Path]] | None = None

    def result(self) -> Schema:
        schema = self._schema(self._root, ())
        # The list grows meanwhile. So a long chain of references takes no recursion.
        definitions = {self._names[id(t)]: self._schema(t, path) for t, path in self._targets}
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return schema | {"$defs": definitions} if definitions else schema

    def _place(self, path: Path) -> str:
        inside = f"`{'.'.join(path)[-200:]}`" if path else "the top"
        return inside + (f" of the function `{self._function}`" if self._function else "")

    def _refuse(self, problem: str, path: Path, way_out: str) -> None:
        if not self._lenient:
            raise Unenforceable(f"{problem}, at {self._place(path)}", way_out, True)

    def _schema(self, node: Any, path: Path) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            self._refuse("a value that is no schema", path, 'Write one like {"type": "string"}')
            return True
        if node.get("not") in ({}, True):  # zod's `never`, and one side of its `optional`
            return False
        result: Schema = {}
        for key, value in node.items():
            if value is not None or key == "const":
                result |= self._keyword(node, key, value, path)
        if "propertyNames" in node:
            self._name_keys(node["propertyNames"], result, path)
        if self._lenient and len(overlapping := result.get("patternProperties", {})) > 1:
            options = [*overlapping.values(), result.get("additionalProperties", True)]
            result |= {"patternProperties": {}, "additionalProperties": {"anyOf": options}}
        self._note_suspects(result, path)
        return {"anyOf": [result, {"type": "null"}]} if node.get("nullable") is True else result

    def _keyword(self, node: Schema, key: str, value: Any, path: Path) -> Schema:
        """What stands for one keyword. Those that constrain nothing are left out."""
        inner, is_number = (*path, key), type(value) in (int, float)
        if key == "type":
            if (names := stated_types(node)) is None and str(value).lower() != "any":
                self._refuse("an unknown `type`", path, "Use one of JSON's types")
            return {key: names} if names else {}
        if key == "const" or (key == "enum" and isinstance(value, list)):
            return {key: value}
        if key == "format":
            return {key: value} if value in _FORMATS else {}
        if key == "$ref" and isinstance(value, str):
            return self._reference(value, path)
        if key == "pattern" and isinstance(value, str):
            return {key: pattern} if (pattern := self._pattern(value, path)) else {}
        if key in _COUNTS and is_number and value >= 0:
            return {} if key[:3] == "max" and value > _UNREACHABLE_COUNT else {key: int(value)}
        if key in _BOUNDS and (is_number or (key[0] == "e" and isinstance(value, bool))):
            outward = -value if "inimum" in key else value
            return {} if outward >= _UNREACHABLE_BOUND else {key: value}
        if key == "required" and isinstance(value, list | bool):
            names = [] if isinstance(value, bool) else [n for n in value if isinstance(n, str)]
            return {key: names} if names else {}
        if key in _LISTS and isinstance(value, list):
            listed = [self._schema(each, (*inner, str(n))) for n, each in enumerate(value)]
            return {key: listed} if listed else {}
        if key in _ONE_SCHEMA:
            return {key: self._schema(value, inner)}
        if key == "unevaluatedProperties" and not node.keys() & COMBINERS:
            stated = "additionalProperties" in node
            return {} if stated else {"additionalProperties": self._schema(value, inner)}
        if key == "properties" and (isinstance(value, dict) or value == []):  # PHP's empty object
            return {key: {name: self._schema(value[name], (*inner, name)) for name in value}}
        if key == "patternProperties" and isinstance(value, dict):
            keys = {name: self._pattern(name, inner) or "" for name in value}
            return {key: {keys[name]: self._schema(value[name], (*inner, name)) for name in keys}}
        if key in _WAYS_OUT and key != "propertyNames":
            says_nothing = value == {} or value is (key.startswith("unevaluated"))
            if not says_nothing:
                self._refuse(f"`{key}`", path, _WAYS_OUT[key])
        elif key in (*_COUNTS, *_BOUNDS, *_LISTS, "enum", "pattern", "required", "properties"):
            self._refuse(f"a value of the wrong kind for `{key}`", path, "Correct it")
        return {}

    def _pattern(self, pattern: str, path: Path) -> str | None:
        try:
            return f"^{patterns.translate(pattern)}$"
        except patterns.Untranslatable as error:
            self._refuse(f"a `pattern` that {error}", path, _CHECK_IT)
            return None

    def _name_keys(self, node: Any, result: Schema, path: Path) -> None:
        """Rewrites the `propertyNames` of a map, which zod's records and pydantic's dicts have."""
        if isinstance(node, dict) and isinstance(node.get("$ref"), str):
            node = follow(node["$ref"], self._root)
        if node is True:
            return
        # A schema with others inside could lead back here.
        is_flat = isinstance(node, dict) and not node.keys() & _NESTING
        names = self._schema(node, (*path, "propertyNames")) if is_flat else {"not": {}}
        if not (asked := names.keys() - {"type"}):
            return
        value, listed = result.get("additionalProperties", True), result.get("properties")
        if not listed and "patternProperties" not in result:
            if asked == {"enum"}:
                keys = {key: value for key in names["enum"] if isinstance(key, str)}
                result |= {"properties": keys, "additionalProperties": False}
                return
            if asked <= {"minLength", "maxLength"}:
                bounds = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
                names, asked = {"pattern": f"^(?s:.{{{bounds}}})$"}, {"pattern"}
            if asked == {"pattern"}:
                keys = {names["pattern"]: value}
                result |= {"patternProperties": keys, "additionalProperties": False}
                return
        self._refuse("`propertyNames`", path, _WAYS_OUT["propertyNames"])

    def _reference(self, reference: str, path: Path) -> Schema:
        target, place = follow(reference, self._root), tuple(pointer(reference))
        if target is None:
            target, place = self._by_id(reference, path)
        if target is None:
            problem = f"the `$ref` to `{reference[:200]}`, which is not in the schema"
            self._refuse(problem, path, "Put its target under `$defs`")
            return {}
        if id(target) not in self._names:
            self._names[id(target)] = f"d{len(self._names)}"
            self._targets.append((target, place))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _by_id(self, reference: str, path: Path) -> tuple[Any, Path]:
        """The target of a reference by `$id` or `$anchor`, or from within a part with an `$id`."""
        if self._ids is None:
            self._ids = {}
            _find_ids(self._root, (), "", self._ids)
        base, node = "", self._root
        for step in *path, "":
            base = _resolved(base, node.get("$id") if isinstance(node, dict) else None)
            node = follow("#/" + step.replace("~", "~0").replace("/", "~1"), node)
        whole = _resolved(base, reference)
        if whole in self._ids:
            return self._ids[whole]
        document, _, fragment = whole.partition("#")
        target, place = self._ids.get(document, (None, ()))
        return follow(f"#{fragment}", target), (*place, *pointer(whole))

    def _note_suspects(self, result: Schema, path: Path) -> None:
        keys = result.keys() & {"oneOf", "minProperties", "patternProperties"}
        keys |= {"minProperties"} if "maxProperties" in result else set()
        limits = [*_COUNTS, "minimum", "maximum"]
        for least, most in zip(limits[::2], limits[1::2], strict=True):
            if least in result and most in result and result[least] > result[most]:
                keys.add("")
        for key in keys | ({""} if result.get("enum") == [] else set()):
            self._places.setdefault(key, []).append(self._place(path))


def _find_ids(node: Any, path: Path, base: str, ids: dict[str, tuple[Schema, Path]]) -> None:
    if isinstance(node, dict):
        base = _resolved(base, node.get("$id"))
        ids.setdefault(base, (node, path))
        if isinstance(node.get("$anchor"), str):
            ids[_resolved(base, "#" + node["$anchor"])] = node, path
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(item, dict | list):
                _find_ids(item, (*path, str(key)), base, ids)


def _resolved(base: str, reference: Any) -> str:
    if not isinstance(reference, str):
        return base
    if reference.startswith("#"):
        return base.partition("#")[0] + reference.removesuffix("#")
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
