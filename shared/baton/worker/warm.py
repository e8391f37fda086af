"""Fills the kernel caches ahead of a worker's first start."""

from contextlib import closing

import torch

from baton.options import EngineOptions, ModelOptions
from baton.worker.ranks.group import RankGroup


@torch.inference_mode()
def warm(model: ModelOptions, engine: EngineOptions) -> None:
    """Start an engine as a worker would, which compiles just what that worker will need."""
    with closing(RankGroup(engine)) as group:
        group.start_engine(group.fetch(model))
