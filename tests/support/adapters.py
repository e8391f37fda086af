"""LoRA adapters for the small checkpoints, written and merged by `peft` itself."""

import contextlib
import copy
import shutil
import warnings
from typing import NamedTuple
from unittest.mock import patch

import torch

from tests.support import reference

UNADAPTED = "kv_b_proj", "o_a_proj"


class Written(NamedTuple):
    folder: object
    merged: object  # the model's folder with the adapter in its weights


def projections(model):
    """Every plain matrix of the language model's layers, but those that take no adapter."""
    linears = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    return [name for name in linears if ".layers." in name and not name.endswith(UNADAPTED)]


@contextlib.contextmanager
def taken_literally(model):
    """By some model types, `peft` takes any `up_proj` to mean the routed experts' in its place."""
    with warnings.catch_warnings(action="ignore"), patch.object(model.config, "model_type", ""):
        yield model


def with_adapter(model_folder, seed=0, **config):
    """As after a training that changes every reply. Keyword arguments are LoraConfig's."""
    import peft

    base = copy.deepcopy(reference.load(model_folder))
    config = {"r": 4, "lora_alpha": 6} | config
    config.setdefault("target_modules", "|".join(projections(base)))
    with taken_literally(base):
        model = peft.get_peft_model(base, peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            noise = torch.randn(parameter.shape, generator=generator) / parameter.shape[1] ** 0.5
            parameter.data.copy_(noise * (0.2 if "lora_B" in name else 1))
    return model


def write_adapter(model_folder, folder, seed=0, **config):
    with warnings.catch_warnings(action="ignore"):
        with_adapter(model_folder, seed, **config).save_pretrained(folder)
    return folder


def merge(model_folder, adapter, folder):
    """What `peft` makes of the adapter's files."""
    import peft

    shutil.copytree(model_folder, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    with taken_literally(copy.deepcopy(reference.load(model_folder))) as base:
        model = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    model.save_pretrained(folder)
    return folder


def adapter_for(model_folder, seed=0, **config):
    """Written once, beside the model."""
    name = "-".join(map(str, [model_folder.name, "adapter", seed, *config.values()]))
    written = Written(model_folder.with_name(name), model_folder.with_name(f"{name}-merged"))
    if not written.merged.exists():
        merge(
            model_folder,
            write_adapter(model_folder, written.folder, seed, **config),
            written.merged,
        )
    return written
