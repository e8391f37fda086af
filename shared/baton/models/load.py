"""Builds one rank's share of a model from its files."""

import importlib
from dataclasses import replace

import torch

from baton.layers.embedding import Embedding
from baton.loading.architectures import FAMILIES
from baton.loading.config import read_config, require
from baton.loading.source import ModelSource
from baton.loading.speculation import SpeculativeConfig
from baton.loading.tensors import StoredTensors
from baton.loading.weights import Watcher, Weights
from baton.models.model import Model
from baton.parallel.rank import Rank


def load_model(
    source: ModelSource,
    device: torch.device,
    dtype: torch.dtype,
    rank: Rank,
    watcher: Watcher | None = None,
    speculation: SpeculativeConfig | None = None,
) -> Model:
    """On the `meta` device it needs no weight files, and gives the model's sizes."""
    family = FAMILIES[source.architecture]
    config = read_config(family.config_class, source.text_config)
    if hasattr(type(config), "hidden_act"):
        require(config, "hidden_act", "silu", "swish")
    stored = None if source.dummy or device.type == "meta" else StoredTensors(source.weight_files)
    # Random weights are rounded to what the checkpoint would hold.
    rounding = source.rounding or (None if stored else source.scheme)
    if scheme := source.rounding or source.scheme:
        rank = replace(rank, block=scheme.block)
    fp8_pages = source.options.kv_cache_dtype != "auto"
    row = 1 + (speculation.drafts if speculation else 0)
    weights = Weights(stored, device, dtype, rank, source.scheme, rounding, fp8_pages, watcher, row)
    tied = source.config.get("tie_word_embeddings") or config.tie_word_embeddings
    embedding = Embedding(weights, config.vocab_size, config.hidden_size, tied)
    module = importlib.import_module(f"baton.models.{family.module}")
    body = module.build(config, weights, source)
    if speculation and speculation.by_head:
        body.draft_head = module.build_head(config, weights.at("mtp"), body.rotation)
    if stored:
        stored.check_all_read()
    return Model(embedding, body, weights)
