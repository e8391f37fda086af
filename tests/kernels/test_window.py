import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import Norm
from baton.layers.window import CSA, WINDOW_ONLY, WindowAttention, WindowConfig, memory_in
from baton.loading.weights import Weights
from baton.parallel.rank import Rank
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    ON_GPU,
    THOROUGH,
    Traffic,
    assert_close,
    padded_input,
    randn,
    random_matrix,
)
from tests.kernels.test_latent import rotation

pytestmark = THOROUGH or []
HCA = "heavily_compressed_attention"
# A small window and a small ratio of HCA, so that the interpreter's few tokens outgrow them.
CONFIG = WindowConfig(64, 3, 64, 16, 32, 1, 16, 12, {CSA: 4, HCA: 16}, 2, 32, 5, 1e-2)
if ON_GPU:
    CONFIG = WindowConfig(64, 64, 512, 64, 32, 8, 16, 128, {CSA: 4, HCA: 128}, 64, 128, 512, 1e-6)


def random_layer(kind, fp8):
    weights = Weights(None, DEVICE, DTYPE, Rank(), fp8_pages=fp8)
    table = rotation(CONFIG.turned)
    layer = WindowAttention(CONFIG, kind, weights, Norm(torch.ones(64), 1e-6), table)
    spec = layer.spec
    compressors = filter(None, (spec.compressor, spec.index_compressor))
    for each in (spec.norm, spec.sinks, *(part for own in compressors for part in own)):
        each.normal_(1, 0.5)
    return layer


@pytest.mark.parametrize(
    ("kind", "padded", "fp8", "width"),
    [
        (CSA, False, False, 16),
        (CSA, True, True, 1),
        (HCA, False, False, 16),
        (HCA, True, True, 3),
        (WINDOW_ONLY, True, False, 1),
    ],
)
def test_a_window_and_its_entries_match_the_reference(kind, padded, fp8, width):
    """Over chunks with checkpoints, rejected drafts and settling. Padding and pools are NaN."""
    from baton.kernels import cuda

    torch.manual_seed(0)
    layer, heads, dim = random_layer(kind, fp8), CONFIG.heads, CONFIG.dim
    spec, asked = layer.spec, CONFIG.index_heads * CONFIG.index_dim
    spec.first_position = int(kind == WINDOW_ONLY)
    traffic = Traffic(layer.layout, budget=3000 if ON_GPU else 26, pages=512, width=width)
    for number, length in enumerate((1, 59, 9020, 120, 700) if ON_GPU else (1, 37)):
        traffic.add(
            [number] * length,
            20 if ON_GPU or width == 16 else 2 * width + 1,
            hints=(9, 22)[: length // 9],
        )
    sides = (cuda, traffic.ours.views), (reference, traffic.theirs.views)

    for step, batch, tokens in traffic.steps(padded):
        for ops, views in sides if step.settles else ():
            views["began"][:, 0] = views["began"][:, 1]  # as if the first layer had run too
            layer.settle(traffic.journals(step), views, ops)
        if not tokens:
            continue
        widths = [heads * dim, asked, dim + layer._tail]
        q, asking, x = padded_input(batch, tokens, sum(widths)).split(widths, dim=1)
        asking = asking.unflatten(1, (CONFIG.index_heads, -1)) if kind == CSA else None
        shares, chosen, results = randn(len(q), CONFIG.index_heads), None, []
        for ops, views in sides:
            memory = memory_in({name: view[:, -1] for name, view in views.items()})
            keys, turned = ops.store_window(x, asking, spec, memory, batch)
            if kind == CSA and not chosen:  # one choice for both, since rounding may change it
                sizes = CONFIG.index_most, spec.longest, spec.ratio
                chosen = ops.choose(turned, shares, memory.index_keys, batch, *sizes)
            found = ops.attend_window(
                q.unflatten(1, (heads, dim)), keys, spec, memory, batch, chosen
            )
            layer._keep(x, keys, memory, batch, ops)
            attending = (batch.position[:tokens] >= spec.first_position).nonzero()[:, 0]
            results.append([keys[:tokens], found[attending]])
            if kind == CSA:
                ends = batch.entry[:tokens][batch.position[:tokens] % 4 == 3] // 4
                size = memory.index_keys.shape[1]
                results[-1] += [turned[:tokens], memory.index_keys[ends // size, ends % size]]
        for ours, theirs in zip(*results, strict=True):
            if len(theirs):
                assert_close(ours, theirs, allowed=3e-2 if fp8 and ON_GPU else None)


@pytest.mark.parametrize("rows", [3, 70, 300])
@pytest.mark.parametrize("form", ["plain", "fp8 blocks", "int4"])
def test_a_product_by_group_matches_the_reference(form, rows):
    from baton.kernels import cuda

    groups, outputs, depth = (8, 1024, 4096) if ON_GPU else (2, 80, 256)
    matrix, x = random_matrix(groups * outputs, depth, form), randn(rows, groups * depth)
    assert_close(cuda.linear_by_group(x, matrix), reference.linear_by_group(x, matrix))
