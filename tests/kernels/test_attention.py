import pytest
import torch

from baton.kernels import reference
from baton.kernels.interface import AttentionSpec
from baton.layers.attention import attention_layout
from baton.parallel.rank import Part
from tests.kernels.harness import (
    DTYPE_NAME,
    ON_GPU,
    THOROUGH,
    Traffic,
    assert_close,
    padded_input,
    randn,
)

# (heads, kv_heads, head_dim, with Qwen3.5's norms, gate and partial rotation)
SHAPES = [(4, 2, 32, True), (3, 1, 16, False)]
if ON_GPU:
    SHAPES += [(16, 4, 256, True), (24, 4, 256, True), (32, 8, 128, False), (9, 3, 64, False)]
else:
    SHAPES += [pytest.param(2, 1, 128, True, marks=THOROUGH)]  # a lone row is merged in bands


@pytest.mark.parametrize(
    ("padded", "fp8", "width", "first"),
    [
        (True, False, 4, 1),
        (True, True, 1, 0),
        pytest.param(False, False, 1, 1, marks=THOROUGH),
        pytest.param(False, True, 16, 0, marks=THOROUGH),
    ],
)
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "qwen"), SHAPES)
def test_attention_matches_the_reference(heads, kv_heads, dim, qwen, padded, fp8, width, first):
    from baton.kernels import cuda

    torch.manual_seed(0)
    angles = randn(16384, dim // (8 if qwen else 2), dtype=torch.float32, scale=3)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    norms = [1 + randn(dim, dtype=torch.float32, scale=0.3) if qwen else None for _ in "qk"]
    spec = AttentionSpec(heads, kv_heads, dim, qwen, rotation, *norms, 1e-6, 1.0 if qwen else 0.7)
    spec.first_position = first
    if fp8:
        spec.key_scale, spec.value_scale = 0.5, 0.03
    layout = attention_layout(Part(kv_heads, dim), "float8_e4m3fn" if fp8 else DTYPE_NAME)
    traffic = Traffic(layout, budget=3000 if ON_GPU else 150, pages=512, width=width)
    for number, length in enumerate((1, 59, 9000, 128, 700) if ON_GPU else (1, 59, 191)):
        traffic.add([number] * length, 3 + number + 2 * width)

    for _, batch, tokens in traffic.steps(padded):
        x = padded_input(batch, tokens, ((1 + qwen) * heads + 2 * kv_heads) * dim)
        ours, theirs = (
            ops.attention(x, spec, pools.views["keys"][:, 1], pools.views["values"][:, 1], batch)
            for ops, pools in ((cuda, traffic.ours), (reference, traffic.theirs))
        )
        assert_close(ours[:tokens], theirs[:tokens], allowed=3e-2 if fp8 and ON_GPU else None)
