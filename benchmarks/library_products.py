"""Other libraries' products, for products.py. Each is bare: no norm, rounding, SwiGLU or sum."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Run = Callable[[], object]
FP8 = torch.float8_e4m3fn


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def cublas(rows: int, outputs: int, inputs: int, copies: int) -> Run:
    x, weights = randn(rows, inputs), [randn(outputs, inputs) for _ in range(copies)]
    return lambda: [torch.mm(x, each.T).shape for each in weights]


def scaled_mm(scaling: str, rows: int, outputs: int, inputs: int, copies: int) -> Run:
    rows, blocks = rows + -rows % 4, inputs // 128
    x = randn(rows, inputs, dtype=FP8)
    weights = [randn(outputs, inputs, dtype=FP8) for _ in range(copies)]
    ones = partial(torch.ones, device="cuda")
    scales = {
        "tensor": (ones(()), ones(())),
        "row": (ones(rows, 1), ones(1, outputs)),
        "block": (ones(blocks, rows).T, ones(outputs // 128, blocks).T),
    }[scaling]
    multiply = partial(
        torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=scaling != "block"
    )
    return lambda: [multiply(x, each.T, *scales).shape for each in weights]


def int4pack(rows: int, outputs: int, inputs: int, copies: int) -> Run:
    if rows > 256:
        raise ValueError("it is made for a few rows")
    x, scales = randn(rows, inputs), randn(inputs // 128, outputs, 2)
    nibbles = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    weights = [torch._convert_weight_to_int4pack(nibbles, 8) for _ in range(copies)]
    return lambda: [torch._weight_int4pack_mm(x, each, 128, scales).shape for each in weights]


def humming(config: dict, rows: int, outputs: int, inputs: int, copies: int) -> Run:
    from humming.layer import HummingLayer

    x, layers = randn(rows, inputs), []
    for _ in range(copies):
        layer = HummingLayer(outputs, inputs, weight_config=config, torch_dtype=x.dtype).cuda()
        layer.load_from_unquantized(randn(outputs, inputs))
        layer.transform()
        layers.append(layer)
    return lambda: [layer(x).shape for layer in layers]


LIBRARIES = {
    "bf16": {"cuBLAS": cublas},
    "fp8": {
        "_scaled_mm by row": partial(scaled_mm, "row"),
        "_scaled_mm by tensor": partial(scaled_mm, "tensor"),
    },
    "block": {"_scaled_mm": partial(scaled_mm, "block")},
    "int4": {
        "_weight_int4pack_mm": int4pack,
        "humming": partial(humming, {"dtype": "uint4", "group_size": 128, "has_zero_point": True}),
    },
}
