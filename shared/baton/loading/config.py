"""config.json as `transformers` reads it: with its defaults, and with old spellings brought up."""

import json
from typing import Any

import transformers

from baton.errors import SetupError

Config = Any  # an instance of the family's config class in `transformers`


def read_config(class_name: str, fields: dict[str, Any]) -> Config:
    # Through JSON, which also makes a copy: `transformers` changes the nested settings in place.
    own = json.loads(json.dumps(fields), object_hook=_infinite)
    try:
        return getattr(transformers, class_name).from_dict(own)
    except Exception as error:  # its checks raise errors of several libraries
        reason = " ".join(str(error).split()).rstrip(".")
        raise SetupError(f"transformers cannot read the model's config.json: {reason}.") from None


def require(config: Config, field: str, *supported: object) -> None:
    """Refuse a setting that would change the maths in a way that Baton does not have."""
    if (value := getattr(config, field, None)) not in supported:
        raise SetupError(f"A model with {field}={value} is not supported.")


def layer_types(config: Config) -> list[str]:
    """Of a hybrid: `full_attention` or `linear_attention` for each layer."""
    older = {"attention": "full_attention", "mamba": "linear_attention"}
    kinds = [older.get(kind, kind) for kind in config.layer_types]
    if unknown := set(kinds) - set(older.values()):
        raise SetupError(f"A model with layers of the type {min(unknown)} is not supported.")
    return kinds


def _infinite(fields: dict[str, Any]) -> Any:
    """JSON has no infinity, so `transformers` writes {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if "__float__" in fields else fields
