import pytest
import torch

from baton.cache.layout import union
from baton.layers.attention import attention_layout
from baton.layers.delta_net import DeltaNetConfig
from baton.layers.mamba2 import Mamba2Config
from baton.loading.source import resolve
from baton.loading.tensors import StoredTensors
from baton.models.load import load_model
from baton.options import ModelOptions
from baton.parallel.rank import Part, Rank
from tests.support.checkpoints import EACH_FAMILY


def load(folder, rank, device="cpu"):
    source = resolve(ModelOptions(model=str(folder)), weights=device == "cpu")
    return load_model(source, torch.device(device), torch.float32, rank)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_rank_reads_only_its_share_of_each_matrix(family, request, monkeypatch):
    folder, read, sizes = request.getfixturevalue(f"{family}_folder"), StoredTensors.read, []

    def counting(self, name, *arguments):
        part = read(self, name, *arguments)
        # Latent experts' projections, those down to a low rank, and what makes a cache that all
        # heads share are on every rank.
        whole = "latent_proj", "_a_proj", ".kv_proj", "compressor", "indexer"
        copied = any(part in name for part in whole)
        if ("proj" in name or "linear.weight" in name) and not copied:
            sizes.append(part.numel() * (name.startswith("layers") and "bias" not in name))
        return part

    monkeypatch.setattr(StoredTensors, "read", counting)
    load(folder, Rank())
    whole = sum(sizes)
    sizes.clear()
    load(folder, Rank(1, 2))
    # Granite's one Mamba group is read by both.
    assert whole / 2 <= sum(sizes) <= whole / 2 * (1.05 if "granite" in family else 1)


@pytest.mark.parametrize("family", ["qwen", "granite_moe"])
def test_the_meta_device_gives_the_sizes_without_the_weights(family, request):
    folder = request.getfixturevalue(f"{family}_folder")
    real, planned = load(folder, Rank()), load(folder, Rank(), "meta")
    assert (planned.weight_bytes, planned.layout) == (real.weight_bytes, real.layout)
    assert 0.9 < real.weight_bytes / (folder / "model.safetensors").stat().st_size <= 1


def test_kinds_of_layer_with_different_pages_and_state_mix_in_one_layout():
    delta = DeltaNetConfig(8, Part(1, 4), Part(2, 4), 4, 0).layout("float32", 1)
    mamba = Mamba2Config(8, Part(3, 4), Part(1, 5), 4, 0).layout("float32", 1)
    wide, narrow = attention_layout(Part(2, 8), "float32"), attention_layout(Part(1, 8), "float32")
    layout, names = union([delta, wide, mamba, delta, narrow])
    shapes = {placed.tensor.name: placed.shape for placed in layout.in_page + layout.in_slot}
    assert len(shapes) == 8
    assert shapes[names[delta]["state"]] == (2, 2, 4, 4)
    assert shapes[names[mamba]["state"]] == (1, 3, 4, 5)
    assert shapes[names[narrow]["values"]] == (1, 64, 1, 8)


def test_the_layout_is_described_as_workers_of_the_last_release_describe_it(qwen_folder):
    assert load(qwen_folder, Rank()).layout.describe() == (
        "keys:float32[2, 64, 2, 32] values:float32[2, 64, 2, 32] "
        "state:float32[2, 4, 32, 16] window:float32[2, 3, 192]"
    )
