"""Published models' shapes on real cards' memory, with no GPU and no weights."""

import json
from functools import cache

import pytest
from msgspec.structs import replace

from baton.engine.fit import Fit
from baton.engine.sizing import GIB, DeviceMemory, Footprint, plan_memory, plan_ranks
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import EngineOptions, ModelOptions
from benchmarks.shapes import SHAPES

CARDS = {"L4": 22.0, "4090": 23.5, "A100": 39.4, "L40S": 44.4, "H100": 79.18}  # GiB, as CUDA counts


def card(name, taken=0):
    return DeviceMemory(True, int(CARDS[name] * GIB), int((CARDS[name] - taken) * GIB))


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    @cache
    def folder(shape):
        path = tmp_path_factory.mktemp("shape")
        (path / "config.json").write_text(json.dumps(SHAPES[shape]))
        return str(path)

    def fit(shape, name, workers=1, taken=0, model=None, **engine):
        source = resolve(ModelOptions(model=folder(shape), **model or {}), weights=False)
        cards = (card(each, taken) for each in name.split())
        return Fit(source, EngineOptions(**engine), *cards, workers=workers)

    return fit


def advice(fit):
    with pytest.raises(SetupError, match="does not fit") as refusal:
        fit.require()
    return str(refusal.value).partition("GiB. ")[2]


@pytest.mark.parametrize(
    ("shape", "name", "workers", "step_tokens"),
    [
        ("qwen3.5-4b", "L4", 1, 4096),
        ("qwen3.5-4b", "4090", 1, 4096),
        ("qwen3.5-4b", "A100", 1, 8192),
        ("qwen3.5-4b", "A100", 2, 4096),
        ("qwen3.5-4b", "L40S", 2, 4096),
        ("qwen3.5-9b", "L4", 1, 1024),
        ("qwen3.5-9b", "4090", 1, 2048),
        ("qwen3.5-9b", "L40S", 1, 8192),
        ("llama-3.1-8b", "L4", 1, 2048),
        ("bamba-9b", "A100", 1, 8192),
    ],
)
def test_the_default_batch_leaves_room_for_long_prompts(fit, shape, name, workers, step_tokens):
    sizes = fit(shape, name, workers).require()
    assert sizes.prefill_tokens == step_tokens
    assert sizes.max_model_len >= 16384 and sizes.seats >= 8


@pytest.mark.parametrize(
    ("shape", "workers", "pages", "slots"),
    [
        ("qwen3.5-4b", 1, 15253, 553),
        ("qwen3.5-4b", 2, 5409, 219),
        ("qwen3.5-27b", 1, 1888, 50),
        ("bamba-9b", 2, 8676, 52),
    ],
)
def test_an_h100_keeps_the_full_batch_and_its_pools(fit, shape, workers, pages, slots):
    sizes = fit(shape, "H100", workers).require()
    assert (sizes.seats, sizes.prefill_tokens) == (min(256, slots), 8192)
    assert (sizes.pages, sizes.slots) == (pages, slots)


def test_a_batch_that_was_asked_for_is_kept(fit):
    sizes = fit("qwen3.5-4b", "L4", max_num_seqs=20, max_num_batched_tokens=9000).require()
    assert (sizes.seats, sizes.prefill_tokens) == (20, 9000)


def test_default_slots_make_way_for_a_length_that_was_asked_for(fit):
    usual = fit("qwen3.5-9b", "4090").require()
    longer = fit("qwen3.5-9b", "4090", model={"max_model_len": 60000}).require()
    assert usual.max_model_len < longer.max_model_len == 60000


def test_a_refusal_names_only_flags_that_would_help(fit):
    two_copies = advice(fit("qwen3.5-9b", "L4", workers=2))
    assert "--prefill 0" in two_copies
    assert "--gpu-memory-utilization" not in two_copies and "--state-slots" not in two_copies

    assert "--gpu-memory-utilization 0.95" in advice(fit("bamba-9b", "L4"))
    assert fit("bamba-9b", "L4", gpu_memory_utilization=0.95).plan().fits

    too_large = advice(fit("qwen3.5-27b", "L4", workers=2))
    assert "--tensor-parallel-size 4" in too_large
    assert "with --gpu-memory-utilization 0.95," not in too_large

    slots = advice(fit("qwen3.5-4b", "L4", state_slots=1000, max_num_seqs=8))
    assert "a lower --state-slots" in slots and "--max-num-seqs" not in slots

    assert "no other process on the GPU" in advice(fit("qwen3.5-4b", "L4", taken=14))


@pytest.mark.thorough
def test_each_rank_is_sized_by_its_own_share_and_card(fit):
    def mixed(**engine):
        return fit("qwen3.5-27b", "H100 L4 L4", tensor_parallel_size=3, **engine)

    with pytest.raises(
        SetupError, match=r"rank 2 of a worker .* 22.0 GiB. .*--rank-shares 79,22,22"
    ):
        mixed().require()
    assert mixed(rank_shares="79,22,22").plan().roomy
    alike = fit("qwen3.5-27b", "L40S", tensor_parallel_size=2, rank_shares="1,4")
    assert "no --rank-shares" in advice(alike)


def test_a_rank_gives_to_pages_the_slots_that_another_has_no_room_for():
    def rank(page, slot):
        model = Footprint(0, page << 20, slot << 20, 0, 0, 0, 0, 0, 64, 4096, False)
        return model, card("L4")

    ranks, options = {0: rank(8, 20), 1: rank(1, 200)}, EngineOptions()
    first, second = (plan_memory(*each, options) for each in ranks.values())
    sizes = plan_ranks(ranks, options).sizes
    assert sizes.slots == second.sizes.slots and sizes.pages > 1.5 * first.sizes.pages
    assert (sizes.pages * 8 + sizes.slots * 20) << 20 < first.allowed


def test_the_vision_tower_takes_its_working_memory_from_a_small_cards_pools(fit):
    def pages(**model):
        return fit("qwen3.5-4b", "L4", model=model, gpu_memory_utilization=1).require().pages

    assert pages(language_model_only=True) - pages() > 700  # of 2 MiB; its weights are 160 of them
    assert "--language-model-only" in advice(fit("qwen3.5-4b", "L4", taken=10))


def test_flags_that_help_only_together_are_named_together(fit):
    both = advice(fit("qwen3.5-4b", "L4", state_slots=1000, kv_cache_tokens=10**6))
    assert "a lower --kv-cache-tokens together with a lower --state-slots" in both


def test_images_borrow_the_memory_beyond_the_share_and_take_the_rest_from_the_pools():
    def pages(images, options):
        sizes = {"weights": GIB, "page": GIB // 64, "slot": 0, "journal": 0, "widened": 0}
        lengths = {"page_tokens": 64, "max_model_len": 4096, "needs_full_length": False}
        model = Footprint(hidden_state=0, logits=0, images=images, **sizes, **lengths)
        return plan_memory(model, DeviceMemory(True, 20 * GIB, 20 * GIB), options).sizes.pages

    default = EngineOptions()
    assert pages(2 * GIB, default) == pages(0, default) == pages(3 * GIB, default) + 64
    everything = replace(default, gpu_memory_utilization=1.0)
    assert pages(2 * GIB, everything) == pages(0, everything) - 128
