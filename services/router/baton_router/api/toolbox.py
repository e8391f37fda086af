"""A request's tools of every type, as the plain functions that chat templates know."""

import json
from typing import Any, Literal, NamedTuple

from baton_router.api.arguments import INPUT
from baton_router.api.body import check_limit
from baton_router.api.errors import ApiError
from baton_router.api.formats import check_schema
from baton_router.api.options import ApiOptions

Function = dict[str, Any]  # with a `name`, and perhaps `description`, `parameters` and `strict`

_DEFAULT_NAMESPACE = "functions"


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: Literal["function", "custom", "tool_search"] = "function"


class Toolbox:
    """Most tools are `listed` at the start of the prompt. A deferred one is shown only at the place
    in the chat where it is loaded, so that loading it leaves the cached prefix valid.
    """

    def __init__(self, options: ApiOptions) -> None:
        self._options = options
        self._origins: dict[str, Origin] = {}
        self._names: dict[tuple[str, str | None], str] = {}
        self._deferred: dict[str, Any] = {}  # and not loaded so far
        self.listed: list[Any] = []  # in the form of OpenAI's chat route
        self.functions: dict[str, Function] = {}  # that may be called, by the model's name for each
        self.left_out: list[str] = []  # types of tools that the provider would have to run

    def add(self, tool: Any, at: str, origin: Origin | None = None, deferred: bool = False) -> str:
        """`tool` has the form of OpenAI's chat route. Returns the model's name for it."""
        function = tool["function"]
        origin = origin or Origin(function["name"])
        name = self.name_of(origin.name, origin.namespace)
        if deferred and name in self.functions:
            return name
        count = max(len(self.listed), len(self.functions)) + 1
        check_limit("tools", count, "tools", self._options.max_tools, "--max-tools")
        check_schema(at, function.get("parameters"), self._options)
        self._origins[name] = origin
        self._names[origin.name, origin.namespace] = name
        self.functions[name] = function = function | {"name": name}
        if deferred:
            self._deferred[name] = tool | {"function": function}
        else:
            self.listed.append(tool | {"function": function})
        return name

    @property
    def has_custom(self) -> bool:
        return any(origin.type == "custom" for origin in self._origins.values())

    def load(self, name: str) -> str:
        """The text that tells the model of this tool. Only the first has its definition."""
        if name not in self.functions:
            return f"The function {name} is not available.\n"
        if name not in self._deferred:
            return f"You can call the function {name}.\n"
        definition = json.dumps(self._deferred.pop(name), ensure_ascii=False)
        return f"You can now call this function too:\n{definition}\n"

    def remove(self, name: str) -> str:
        """The text that tells the model so."""
        self.functions.pop(name, None)
        return f"The function {name} is no longer available.\n"

    def name_of(self, name: str, namespace: str | None = None) -> str:
        if known := self._names.get((name, namespace)):
            return known
        if namespace and namespace != _DEFAULT_NAMESPACE:
            name = f"{namespace.rstrip('_')}__{name}"
        while name in self._origins:
            name += "_"
        return name

    def origin(self, name: str) -> Origin:
        """Of a call. A model may leave out the namespace, as the client's instructions do."""
        if name in self._origins:
            return self._origins[name]
        alike = [origin for origin in self._origins.values() if origin.name == name]
        return alike[0] if len(alike) == 1 else Origin(name)

    def chosen(self, name: str, namespace: str | None = None) -> str:
        """The model's name for a tool that `tool_choice` names."""
        origin = Origin(name, namespace) if namespace else self.origin(name)
        found = self.name_of(origin.name, origin.namespace)
        if found not in self.functions:
            raise ApiError("tool_choice", f"`{name}` is not among the tools that can be called.")
        return found


def function_tool(name: str, description: str | None, schema: Any, strict: bool | None) -> Any:
    """A tool in the form that chat templates expect."""
    fields = {"name": name, "description": description, "parameters": schema, "strict": strict}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def custom_tool(name: str, description: str | None, syntax: str | None, grammar: str | None) -> Any:
    """A tool that takes free text, as a function of one string."""
    text = {"type": "string", "description": "The whole input, as plain text."}
    if syntax == "regex":
        text["pattern"] = f"^(?:{grammar})$"
    elif grammar:
        text["description"] = f"The whole input, as plain text in this Lark grammar:\n{grammar}"
    schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    return function_tool(name, description, schema, syntax == "regex" or None)
