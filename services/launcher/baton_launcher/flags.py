"""Makes a command's flags from the fields of option Structs, and the Structs from the flags.

Typer only prints the help and reads the environment. Types, bounds and defaults are msgspec's,
so they exist once.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, get_args, get_origin

import msgspec
import typer
from msgspec import inspect as types

from baton.errors import SetupError

_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str | None:
    """Only secrets come from the environment: Kubernetes fills it with names like BATON_PORT."""
    secret = field.endswith(("_key", "_token")) or field == "redis"
    return f"BATON_{field.upper()}" if secret else None


def read_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        problem = str(error).replace("`", "")
        raise ValueError(f"""Expected a JSON object, such as '{{"a": 1}}' ({problem})""") from None


@dataclass(frozen=True)
class Flag:
    field: msgspec.structs.FieldInfo
    description: str
    kind: types.Type  # without the None that it may also be

    @classmethod
    def of(cls, field: msgspec.structs.FieldInfo) -> "Flag":
        info = types.type_info(field.type)
        assert isinstance(info, types.Metadata), f"{field.name} needs a description"
        kinds = info.type.types if isinstance(info.type, types.UnionType) else (info.type,)
        kind = next(each for each in kinds if not isinstance(each, types.NoneType))
        return cls(field, (info.extra_json_schema or {})["description"], kind)

    @property
    def name(self) -> str:
        return flag_name(self.field.name)

    @property
    def positional(self) -> bool:
        return self.field.required

    @property
    def is_switch(self) -> bool:
        return isinstance(self.kind, types.BoolType)

    @property
    def is_list(self) -> bool:
        return isinstance(self.kind, types.VarTupleType)

    @property
    def is_object(self) -> bool:
        return isinstance(self.kind, types.DictType)

    @property
    def choices(self) -> str:
        values = self.kind.values if isinstance(self.kind, types.LiteralType) else ()
        return ", ".join(map(str, values))

    def convert(self, given: Any) -> Any:
        """As in vLLM, an integer may be written 8k, which is 8,000, or 8K, which is 8,192."""
        value = given
        if isinstance(self.kind, types.IntType) and re.fullmatch(r"\d+(\.\d+)?[kmgKMG]", given):
            value = int(Decimal(given[:-1]) * _MULTIPLES[given[-1]])
        try:
            value = read_object(given) if self.is_object else value
            return msgspec.convert(value, self.field.type, strict=False)
        except ValueError as error:
            problem = str(error).partition(" - at `$")[0].replace("`", "")
            problem = problem.replace(" | null", "").replace(", got str", "")
            if self.choices:
                problem = f"Not one of the choices, which are {self.choices}"
            raise SetupError(f"{self.name} {given}: {problem}.") from None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command`, whose parameters are option Structs, a flag for each of their fields.

    A parameter of the type `Annotated[Options, "a", "b"]` leaves the fields a and b without flags.
    Fields of the same name share one flag. A field without a default is a positional argument.
    """
    structs: dict[str, tuple[type[msgspec.Struct], list[Flag]]] = {}
    parameters: dict[str, inspect.Parameter] = {}
    by_name: dict[str, Flag] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        struct, hidden = parameter.annotation, []
        if get_origin(struct) is Annotated:
            struct, *hidden = get_args(struct)
        flags = [Flag.of(f) for f in msgspec.structs.fields(struct) if f.name not in hidden]
        structs[name] = struct, flags
        for flag in flags:
            by_name.setdefault(flag.name, flag)
            parameters.setdefault(flag.field.name, _parameter(flag, panel=name.capitalize()))

    def run(**values: Any) -> None:
        command(**{name: _build(*parts, values) for name, parts in structs.items()})

    run.__name__ = command.__name__
    run.__doc__ = command.__doc__
    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    vars(run)["flags"] = by_name
    return run


def flags_of(app: typer.Typer) -> dict[str, dict[str, Flag]]:
    """Of each command that was made `with_flags`."""
    return {
        command.name or command.callback.__name__: command.callback.flags
        for command in app.registered_commands
        if command.callback and hasattr(command.callback, "flags")
    }


def _parameter(flag: Flag, panel: str) -> inspect.Parameter:
    name, spelling, description = flag.field.name, flag.name, flag.description
    annotation: Any = str | None
    metavars = {types.IntType: "N", types.FloatType: "NUMBER", types.DictType: "JSON"}
    metavar = metavars.get(type(flag.kind), "TEXT")
    if flag.is_switch:
        spelling, annotation, metavar = f"{spelling}/--no-{spelling[2:]}", bool | None, ""
    elif flag.is_list:
        annotation, description = list[str] | None, f"{description} May be repeated."
    elif flag.choices:
        description = f"{description} One of: {flag.choices}."

    if flag.positional:
        annotation, default = str, typer.Argument(..., help=description, metavar=name.upper())
    else:
        # None stands for "not given", which leaves the default to the Struct.
        default = typer.Option(
            None,
            spelling,
            help=description + _default_text(flag.field.default),
            metavar=metavar,
            envvar=variable_name(name),
            show_default=False,
            rich_help_panel=panel,
        )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _default_text(default: Any) -> str:
    if isinstance(default, bool):
        default = "on" if default else "off"
    return "" if default in (None, "", (), msgspec.NODEFAULT) else f" Default: {default}."


def _build(
    struct: type[msgspec.Struct], flags: list[Flag], values: Mapping[str, Any]
) -> msgspec.Struct:
    given = {
        flag.field.name: flag.convert(value)
        for flag in flags
        if (value := values[flag.field.name]) not in (None, [], ())
    }
    try:
        return struct(**given)
    except ValueError as error:  # of its __post_init__
        raise SetupError(str(error)) from None
