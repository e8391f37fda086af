from baton.options import EngineOptions, ModelOptions
from baton_launcher.models import LocalModel
from baton_launcher.options import FleetOptions
from baton_router.api.options import ApiOptions
from baton_router.options import ModelSettings, RouterOptions


def local_model(model, memory=None, device="auto", degree=1, utilization=0.9, **fleet):
    """A model of `baton serve`, from its options or only a name."""
    options = ModelOptions(model=model) if isinstance(model, str) else model
    engine = EngineOptions(
        device=device, gpu_memory_utilization=utilization, tensor_parallel_size=degree
    )
    settings = ModelSettings(options, ApiOptions(), RouterOptions())
    return LocalModel(settings, FleetOptions(**fleet), engine, memory)
