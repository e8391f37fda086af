"""What a request gets where it says nothing: the model's own settings, then the server's flags."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from baton.errors import SetupError
from baton.loading.source import SAMPLING_FIELDS, ModelSource, sampling_defaults
from baton.protocol.messages import Sampling
from baton_router.api.options import ApiOptions
from baton_router.api.sampling import SamplingBody
from baton_router.text.template import ChatTemplate, TemplateRefusal

log = logging.getLogger(__name__)

_FILE = "generation_config.json"
_Length = Annotated[int, msgspec.Meta(ge=1)]


def choose_sampling(source: ModelSource, options: ApiOptions) -> tuple[dict[str, Any], int | None]:
    """The defaults, and the most tokens of any reply.

    As in vLLM, a `max_new_tokens` from a flag is a limit, and the model's own is only a default.
    """
    where, overrides = options.generation_config, options.override_generation_config
    own, given = {}, {}
    if where == "auto":
        own = source.sampling_defaults
        origin = f"the model's {_FILE}" if own else "the model sets none"
    elif where == "vllm":
        origin = "--generation-config vllm"
    else:
        origin = f"--generation-config {where}"
        path = Path(where).expanduser()
        if not (file := path / _FILE if path.is_dir() else path).is_file():
            raise SetupError(f"{origin}: give auto, vllm, or a folder that has a {_FILE}.")
        given = _checked(origin, _read(file))
    if overrides:
        origin += ", then --override-generation-config"
        given |= _checked("--override-generation-config", overrides)
    if unknown := sorted(overrides.keys() - {*SAMPLING_FIELDS, "do_sample"}):
        log.warning(
            "Ignoring %s in --override-generation-config, which can set %s",
            *(", ".join(unknown), ", ".join(SAMPLING_FIELDS)),
        )
    cleared = {SAMPLING_FIELDS.get(name) for name, value in overrides.items() if value is None}
    chosen = {name: value for name, value in (own | given).items() if name not in cleared}

    in_force = replace(Sampling(max_tokens=source.max_model_len), **chosen)
    listed = ", ".join(f"{name} {getattr(in_force, name)}" for name in SAMPLING_FIELDS.values())
    log.info("Sampling defaults (%s): %s", origin, listed)
    return chosen, chosen.get("max_tokens") if "max_tokens" in given else None


def check_variables(variables: dict[str, Any], template: ChatTemplate | None) -> None:
    """At the start, since defaults that the template refuses would fail every chat."""
    flag = "--default-chat-template-kwargs"
    if not variables:
        return
    if template is None:
        raise SetupError(f"{flag} is set, but the model has no chat template: remove it.")
    if taken := sorted(template.reserved & variables.keys()):
        raise SetupError(f"{flag}: the name {taken[0]} is reserved.")
    try:
        template.render([{"role": "user", "content": "Hello"}], variables=variables)
    except TemplateRefusal as refusal:
        raise SetupError(f"The chat template refuses {flag} ({refusal}): change it.") from None
    log.info("Chat template defaults: %s", msgspec.json.encode(variables).decode())


def _read(file: Path) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(file.read_bytes()), dict[str, Any])
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {file}: {error}.") from None


def _checked(origin: str, generation: dict[str, Any]) -> dict[str, Any]:
    """Within the bounds that a request's fields have."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(SamplingBody)}
    kinds["max_tokens"] = _Length
    names = {ours: theirs for theirs, ours in SAMPLING_FIELDS.items()}
    checked = {}
    for name, value in sampling_defaults(generation).items():
        try:
            checked[name] = msgspec.convert(value, kinds[name], strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`", "").replace(" | null", "")
            raise SetupError(f"{origin} sets {names[name]} to {value!r}: {problem}.") from None
    return checked
