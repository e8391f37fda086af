"""Qwen3.5: Qwen3-Next with DeltaNet's projections stored apart, and a vision tower.

For text, the three axes of its multimodal RoPE have the same position, which is plain RoPE.
"""

from baton.layers.delta_net import DeltaNetConfig
from baton.layers.linear import Projection
from baton.layers.vision import VisionTower
from baton.loading.config import Config, read_config
from baton.loading.source import ModelSource
from baton.loading.weights import Weights
from baton.models import qwen3_next
from baton.models.model import Body

build_head = qwen3_next.build_head


def build(config: Config, weights: Weights, source: ModelSource) -> Body:
    body = qwen3_next.build(config, weights, source, _inputs)
    saved = weights.stored is None or "visual.pos_embed.weight" in weights
    if source.images and saved and weights.rank.leads:
        vision = read_config("Qwen3_5VisionConfig", source.config["vision_config"])
        sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
        tower = weights.at("visual").unrounded()
        body.vision = VisionTower(vision, source.images, tower, body.rotation, sections)
    return body


def _inputs(delta: DeltaNetConfig) -> list[Projection]:
    return [
        *Projection.split("in_proj_qkv", *delta.channels),
        Projection.whole("in_proj_z", delta.values),
        Projection.whole("in_proj_b", delta.gates),
        Projection.whole("in_proj_a", delta.gates),
    ]
