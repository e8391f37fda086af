import pytest
import torch

from baton.cache.layout import CacheLayout, CacheTensor
from baton.engine import packer
from baton.kernels import reference
from baton.kernels.latent import Chosen, Latents, LatentSpec
from baton.kernels.matrix import FP8
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    DTYPE_NAME,
    ON_GPU,
    THOROUGH,
    Traffic,
    assert_close,
    padded_input,
    randn,
)

ON_HOPPER = ON_GPU and torch.cuda.get_device_capability()[0] == 9
# (heads, latent, key, shared and value widths, with RoPE)
SHAPES = [(3, 32, 16, 16, 32, True), pytest.param(5, 64, 32, 16, 16, False, marks=THOROUGH)]
if ON_GPU:
    SHAPES = [(32, 512, 128, 64, 128, False), (11, 512, 128, 64, 128, True)]


def rotation(width):
    angles = randn(16384, width // 2, dtype=torch.float32, scale=3)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def paged(fp8, **widths):
    dtype = "float8_e4m3fn" if fp8 else DTYPE_NAME
    return CacheLayout(tuple(CacheTensor(name, dtype, 1, (n,)) for name, n in widths.items()))


@pytest.mark.parametrize(
    ("padded", "fp8", "width"),
    [
        pytest.param(True, False, 4, marks=THOROUGH),
        pytest.param(False, True, 1, marks=THOROUGH),
        pytest.param(False, False, 1, marks=THOROUGH),
        pytest.param(True, True, 16, marks=THOROUGH),
    ],
)
@pytest.mark.parametrize(("heads", "latent", "key", "shared", "value", "rope"), SHAPES)
@pytest.mark.parametrize("flashinfer", [False, True] if ON_HOPPER else [False])
def test_latent_attention_matches_the_reference(
    flashinfer, heads, latent, key, shared, value, rope, padded, fp8, width, monkeypatch
):
    """A step that is not padded has a long chunk, whose context is expanded in several pieces."""
    from baton.kernels import cuda
    from baton.kernels.cuda import attend_expanded, attend_planned

    torch.manual_seed(0)
    kernels, kernel_for = [], attend_planned.kernel_for if flashinfer else lambda *_: None
    monkeypatch.setattr(
        attend_planned, "kernel_for", lambda *both: kernels.append(kernel_for(*both)) or kernels[-1]
    )
    monkeypatch.setattr(attend_planned, "LEAST_ROWS", 2)
    monkeypatch.setattr(attend_expanded, "LEAST_TOKENS", (0, 0))
    monkeypatch.setattr(packer, "LONG_CHUNK_PAIRS", 1 << 20 if ON_GPU else 500)
    monkeypatch.setattr(attend_expanded, "EXPANDED_AT_ONCE", 1 << 24 if ON_GPU else 1)
    up = randn(heads, key + value, latent, scale=latent**-0.5)
    norm, table = 1 + randn(latent, dtype=torch.float32, scale=0.3), rotation(shared)
    spec = LatentSpec(up, key, norm, 1e-6, 1.5 / (key + shared) ** 0.5, table if rope else None)
    spec.page_scale = 0.25 if fp8 else 1.0
    layout = paged(fp8, latent=latent, shared=shared)
    traffic = Traffic(layout, budget=3000 if ON_GPU else 130, pages=512, width=width)
    for number, length in enumerate((1, 59, 9020, 128, 700) if ON_GPU else (1, 139)):
        traffic.add([number] * length, 2 + number + width)

    for _, batch, tokens in traffic.steps(padded):
        projected = padded_input(batch, tokens, heads * (key + shared) + latent + shared)
        q, x = projected.tensor_split([heads * (key + shared)], dim=1)
        ours, theirs = (
            ops.latent_attention(
                q, x, spec, Latents(views["latent"][:, 1], views["shared"][:, 1]), batch, None
            )
            for ops, views in ((cuda, traffic.ours.views), (reference, traffic.theirs.views))
        )
        assert_close(ours[:tokens], theirs[:tokens], allowed=3e-2 if fp8 and ON_GPU else None)
    assert {kernel is not None for kernel in kernels} == {flashinfer}


def random_source(tokens, most, size, dim, shared, dtype):
    """Its first page is NaN, and so is what the entries past each count would lead to."""
    pool = randn(2 + 3 * most // size, size * (dim + shared))
    pool[0] = torch.nan
    latent, more = pool.to(dtype).split([size * dim, size * shared], dim=1)
    pages = Latents(latent.unflatten(1, (size, dim)), more.unflatten(1, (size, shared)))
    counts = torch.randint(1, most + 1, (tokens,), device=DEVICE)
    counts[:2] = torch.tensor([most, 1])[:tokens]
    entries = torch.randint(size, len(pool) * size, (tokens, most), device=DEVICE)
    entries *= torch.arange(most, device=DEVICE) < counts[:, None]
    return pages, Chosen(entries.int(), counts.int())


@pytest.mark.parametrize("dtype", [DTYPE, pytest.param(FP8, marks=THOROUGH)], ids=["plain", "fp8"])
@pytest.mark.parametrize("tokens", [2, 150 if ON_GPU else 5])
def test_attention_over_chosen_entries_matches_the_reference(tokens, dtype):
    from baton.kernels import cuda

    torch.manual_seed(0)
    heads, dim, shared, most = (128, 512, 64, 2048) if ON_GPU else (19, 32, 16, 70)
    source = random_source(tokens, most, 64, dim, shared, dtype)
    queries = Latents(randn(tokens, heads, dim), randn(tokens, heads, shared))
    ours, theirs = (
        ops.attend_chosen(queries, *source, 2 * dim**-0.5, 0.7) for ops in (cuda, reference)
    )
    assert_close(ours, theirs)
