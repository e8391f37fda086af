"""The messages of whichever Baton is on the path, by their names on the wire and not in Python."""

import itertools

import msgspec
from msgspec import inspect as types

from baton.protocol import messages, peers

CHANNELS = {
    "hello": messages.Hello,
    "command": messages.Command,
    "report": messages.Report,
    "sender": peers.FromSender,
    "receiver": peers.FromReceiver,
}


def _options(kind):
    return kind.types if isinstance(kind, types.UnionType) else [kind]


def fields():
    """Each field's type, and what its absence means."""
    for channel, union in CHANNELS.items():
        yield from _describe(types.type_info(union), channel, ())


def _describe(union, path, inside):
    for kind in _options(union):
        if isinstance(kind, types.StructType) and kind.cls not in inside:
            here = f"{path}<{kind.tag}>" if kind.tag else path
            yield f"{here} is {'an array' if kind.array_like else 'a map'}"
            for index, field in enumerate(kind.fields):
                name = f"{here}.{index if kind.array_like else field.encode_name}"
                if field.required or not kind.cls.__struct_config__.omit_defaults:
                    yield f"{name} is always sent"
                if field.default is not msgspec.NODEFAULT:
                    yield f"{name} defaults to {field.default!r}"
                yield from _describe(field.type, name, (*inside, kind.cls))
        elif isinstance(kind, types.CollectionType):
            yield from _describe(kind.item_type, f"{path}[]", inside)
        elif isinstance(kind, types.LiteralType):
            yield from (f"{path} takes {value}" for value in kind.values)
        else:
            yield f"{path} takes {type(kind).__name__.removesuffix('Type').lower()}"


def examples():
    """One of each message as `channel hex`, with another value in every field."""
    for channel, union in CHANNELS.items():
        for kind in _options(types.type_info(union)):
            message = _example(kind, itertools.count(2), ())
            yield f"{channel} {msgspec.msgpack.encode(message).hex()}"


def _example(kind, numbers, inside):
    match kind:
        case types.StructType():
            inside = (*inside, kind.cls)
            return kind.cls(**{f.name: _example(f.type, numbers, inside) for f in kind.fields})
        case types.CollectionType():
            items = [k for k in _options(kind.item_type) if inside.count(getattr(k, "cls", 0)) < 2]
            return [_example(item, numbers, inside) for item in items]
        case types.DictType():
            key = _example(kind.key_type, numbers, inside)
            return {key: _example(kind.value_type, numbers, inside)}
        case types.UnionType():
            return _example(kind.types[0], numbers, inside)
        case types.LiteralType():
            return kind.values[-1]
    number = next(numbers)
    return {
        types.IntType: number,
        types.FloatType: number + 0.5,
        types.StrType: f"text {number}",
        types.BytesType: number.to_bytes(4, "little"),
        types.BoolType: True,
    }[type(kind)]
