"""Fills the kernel caches ahead of a worker's first start."""

import torch

from baton.engine.build import build_engine
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions


@torch.inference_mode()
def warm(model: ModelOptions, engine: EngineOptions) -> None:
    """Start an engine as a worker would, which compiles just what that worker will need."""
    build_engine(resolve(model, weights=True), model, engine).runner.crew.close()
