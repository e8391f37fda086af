"""Makes a command's flags from the fields of option Structs, and the Structs from the flags.

Typer only splits the command line. Types, bounds and defaults are msgspec's, so they exist once.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, get_args, get_origin

import msgspec
import typer
from msgspec import inspect as types

from baton.errors import SetupError


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str | None:
    """Only secrets come from the environment: Kubernetes fills it with names like BATON_PORT."""
    secret = field.endswith(("_key", "_token")) or field == "redis"
    return f"BATON_{field.upper()}" if secret else None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command`, whose parameters are option Structs, a flag for each of their fields.

    A parameter of the type `Annotated[Options, "a", "b"]` leaves the fields a and b without flags.
    Fields of the same name share one flag. A field without a default is a positional argument.
    """
    structs: dict[str, tuple[type[msgspec.Struct], list[types.Field]]] = {}
    parameters: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        struct, hidden = parameter.annotation, []
        if get_origin(struct) is Annotated:
            struct, *hidden = get_args(struct)
        fields = _fields(struct, hidden)
        structs[name] = struct, fields
        for field in fields:
            parameters.setdefault(field.name, _parameter(field, panel=name.capitalize()))

    def run(**values: Any) -> None:
        command(**{name: _build(*parts, values) for name, parts in structs.items()})

    run.__name__ = command.__name__
    run.__doc__ = command.__doc__
    run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run


def spread(app: typer.Typer, arguments: list[str]) -> list[str]:
    """Rewrite `--flag a b`, as vLLM takes it, to `--flag a --flag b`.

    Only after MODEL, which could otherwise be taken for one more value.
    """
    commands = getattr(typer.main.get_command(app), "commands", {})
    if len(arguments) < 2 or arguments[0] not in commands or arguments[1].startswith("-"):
        return arguments
    lists = {option.opts[0] for option in commands[arguments[0]].params if option.multiple}
    result: list[str] = []
    for argument in arguments:
        if len(result) > 2 and result[-2] in lists and not argument.startswith("-"):
            result.append(result[-2])
        result.append(argument)
    return result


def _fields(struct: type[msgspec.Struct], hidden: Collection[str]) -> list[types.Field]:
    info = types.type_info(struct)
    assert isinstance(info, types.StructType)
    return [field for field in info.fields if field.name not in hidden]


def _parameter(field: types.Field, panel: str) -> inspect.Parameter:
    assert isinstance(field.type, types.Metadata), f"{field.name} needs a description"
    description = (field.type.extra_json_schema or {})["description"]
    kind = field.type.type
    if isinstance(kind, types.UnionType):
        kind = next(option for option in kind.types if not isinstance(option, types.NoneType))

    flag = flag_name(field.name)
    annotation: Any = str | None
    metavar = {types.IntType: "N", types.FloatType: "NUMBER"}.get(type(kind), "TEXT")
    if isinstance(kind, types.BoolType):
        flag, annotation, metavar = f"{flag}/--no-{flag[2:]}", bool | None, ""
    elif isinstance(kind, types.VarTupleType):
        annotation, description = list[str] | None, f"{description} May be repeated."
    elif isinstance(kind, types.DictType):
        metavar = "JSON"
    elif isinstance(kind, types.LiteralType):
        description = f"{description} One of: {', '.join(map(str, kind.values))}."

    if field.required:
        annotation, default = str, typer.Argument(..., help=description, metavar=field.name.upper())
    else:
        # None stands for "not given", which leaves the default to the Struct.
        default = typer.Option(
            None,
            flag,
            help=description + _default_text(field.default),
            metavar=metavar,
            envvar=variable_name(field.name),
            show_default=False,
            rich_help_panel=panel,
        )
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _default_text(default: Any) -> str:
    if isinstance(default, bool):
        default = "on" if default else "off"
    return "" if default in (None, "", (), msgspec.NODEFAULT) else f" Default: {default}."


def _build(
    struct: type[msgspec.Struct], fields: list[types.Field], values: Mapping[str, Any]
) -> msgspec.Struct:
    given = {f.name: values[f.name] for f in fields if values[f.name] not in (None, [], ())}
    for field in fields:
        assert isinstance(field.type, types.Metadata)
        if field.name in given and isinstance(field.type.type, types.DictType):
            try:
                given[field.name] = msgspec.json.decode(given[field.name])
            except msgspec.DecodeError as error:
                raise SetupError(f"{flag_name(field.name)}: {error}.") from None
    try:
        return msgspec.convert(given, struct, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        if not path:
            raise SetupError(problem) from None
        name = re.split(r"\W", path)[0]
        problem = problem.replace("`", "").replace(" | null", "").replace(", got str", "")
        if problem.startswith("Invalid enum"):
            problem = "Not one of the choices, which --help lists"
        raise SetupError(f"{flag_name(name)} {given[name]}: {problem}.") from None
