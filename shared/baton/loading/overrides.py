"""Applies --hf-overrides to a model's config.json."""

import logging
from typing import Any

from baton.errors import SetupError

log = logging.getLogger(__name__)

Fields = dict[str, Any]

_ROPE = "rope_parameters", "rope_scaling", "rope_theta"


def merge(fields: Fields, changes: Fields) -> Fields:
    """Objects are merged key by key, and anything else is replaced."""
    merged = dict(fields)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(fields.get(key), dict)
        merged[key] = merge(fields[key], value) if nested else value
    return merged


def override(config: Fields, overrides: Fields) -> Fields:
    """A setting of the language model reaches it, whether or not it is written under text_config.

    vLLM drops such a setting in silence where the config is nested in another way than the flag.
    """
    outer = dict(overrides)
    inner = outer.pop("text_config", {})
    if not isinstance(inner, dict):
        raise SetupError("--hf-overrides: text_config must be a JSON object.")
    if not (text := config.get("text_config")):
        return _change(config, merge(outer, inner))
    shared = {key: value for key, value in outer.items() if key in text or key in _ROPE}
    own = {key: value for key, value in outer.items() if key in config or key not in shared}
    return _change(config, own) | {"text_config": _change(text, merge(shared, inner))}


def _change(config: Fields, changes: Fields) -> Fields:
    plain = {key: value for key, value in changes.items() if key not in _ROPE}
    for key in sorted(plain.keys() - config.keys()):
        log.warning("--hf-overrides sets %s, which the model's config.json does not have", key)
    config = merge(config, plain)
    for key in _ROPE:
        if key in changes:
            config = _change_rope(config, key, changes[key])
    return config


def _change_rope(config: Fields, key: str, value: Any) -> Fields:
    """In the spelling that the config has. Of two, `transformers` reads one and drops the other."""
    home = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(home) or {}
    if key == "rope_theta":
        return config | ({home: rope | {key: value}} if key in rope else {key: value})
    if not isinstance(value, dict | None):
        raise SetupError(f"--hf-overrides: {key} must be a JSON object, or null for no scaling.")
    value = {"rope_type": "default"} if value is None else value
    rope = rope | value
    if kind := value.get("rope_type") or value.get("type"):
        rope = {name: each for name, each in rope.items() if name != "type"} | {"rope_type": kind}
    return config | {home: rope}
