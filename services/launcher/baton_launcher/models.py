"""Each model's settings: the command's flags, with the model's entry of --models over them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from baton.errors import SetupError
from baton.options import EngineOptions, ModelOptions
from baton_launcher.arguments.entries import Entry
from baton_launcher.options import FleetOptions
from baton_planner.options import PolicyOptions
from baton_router.api.options import ApiOptions
from baton_router.options import ModelSettings, RouterOptions

# What an entry may set. The rest concerns the whole process, as keys and ports do.
OWN_FLAGS = {
    *ModelOptions.__struct_fields__,
    *EngineOptions.__struct_fields__,
    "prefill",
    "decode",
    "served_model_name",
    "chat_template",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "tool_call_parser",
    "reasoning_parser",
    "enable_auto_tool_choice",
    "max_images",
    "routing_policy",
    "local_prefill_tokens",
    "max_queued_requests",
    "max_running_choices",
    "max_retries",
    "no_worker_timeout",
}
OWN_PLANNER_FLAGS = {
    *(set(PolicyOptions.__struct_fields__) - {"interval"}),
    "namespace",
    "prefill_deployment",
    "decode_deployment",
    "dry_run",
}


@dataclass(frozen=True)
class LocalModel:
    """A model of `baton serve`, and the workers that it asks for."""

    settings: ModelSettings
    fleet: FleetOptions
    engine: EngineOptions
    # Its own --gpu-memory-utilization. The one in `engine` is shared by the models without one.
    memory: float | None = None

    @property
    def name(self) -> str:
        return self.settings.names[0]


def settings_of(
    entries: Sequence[Entry], model: ModelOptions, api: ApiOptions, router: RouterOptions
) -> tuple[ModelSettings, ...]:
    settings = [ModelSettings(e.over(model), e.over(api), e.over(router)) for e in entries]
    uses = Counter(name for each in settings for name in set(each.names))
    if repeated := [name for name, count in uses.items() if count > 1]:
        raise SetupError(
            f"Several models are named {repeated[0]}: name each, as in --models a=MODEL b=MODEL."
        )
    return tuple(settings)


def local_models(
    entries: Sequence[Entry],
    settings: Sequence[ModelSettings],
    fleet: FleetOptions,
    engine: EngineOptions,
) -> list[LocalModel]:
    return [
        LocalModel(
            each,
            entry.over(fleet),
            replace(entry.over(engine), gpu_memory_utilization=engine.gpu_memory_utilization),
            entry.fields.get("gpu_memory_utilization"),
        )
        for entry, each in zip(entries, settings, strict=True)
    ]
