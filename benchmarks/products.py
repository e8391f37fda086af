"""Times matrix products on a GPU: Baton's, and the libraries' kernels for the same format.

    python benchmarks/products.py [--formats fp8,int4] [--rows 1,32]

Each product runs in a CUDA graph, in turn over enough copies of its weights to outgrow the L2
cache. The shapes are Qwen3.5-4B's.
"""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from library_products import LIBRARIES

from baton.kernels import cuda
from baton.kernels.interface import Norm, Normed
from baton.kernels.matrix import Matrix
from baton.loading.formats import rounded
from baton.loading.schemes import WHOLE, Format

FORMATS = {"bf16": None, "fp8": (8, 1, WHOLE), "block": (8, 128, 128), "int4": (4, 1, 128)}
SHAPES = {  # outputs, inputs
    "in": (12288, 2560),
    "gate_up": (18432, 2560),
    "out": (2560, 4096),
    "down": (2560, 9216),
}
COPIES = 16


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_matrix(form: str, shape: tuple[int, int]) -> Matrix:
    weights, spec = randn(*shape) * shape[1] ** -0.5, FORMATS[form]
    if not spec:
        return Matrix(weights)
    return rounded("", shape, Format(*spec), lambda *_: weights).cut(*map(range, shape))


def baton(form: str, shape: str, rows: int) -> Callable[[], None]:
    """The product with all that a step does around it: the norm, rounding, SwiGLU, the sum."""
    first = random_matrix(form, SHAPES[shape])
    matrices = [replace(first, values=first.values.clone()) for _ in range(COPIES)]
    x = Normed(randn(rows, 2560), Norm(torch.ones(2560, device="cuda"), 1e-6))
    cuda.norm.begin_norm(x, 64)
    if x.weighted is not None and x.squares is not None:
        x.weighted.copy_(x.values)
        x.squares.fill_(64)
    inner = randn(rows, first.inputs)

    def run() -> None:
        for matrix in matrices:
            if shape == "in":
                cuda.linear(x, [matrix])
            elif shape == "gate_up":
                cuda.linear_activated(x, matrix, "swiglu")
            else:
                cuda.add_linear(x, inner, matrix, 0.01)

    return run


def micros(run: Callable[[], object]) -> float:
    run()
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    run()
    graph.capture_end()
    for _ in range(4):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / COPIES)
    return round(sorted(times)[1], 2)


def main() -> None:
    def listed(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", type=listed, default=list(FORMATS))
    parser.add_argument("--rows", type=listed, default=[1, 32, 128, 1024, 8192])
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for form, rows, shape in itertools.product(options.formats, map(int, options.rows), SHAPES):
        times: dict[str, object] = {"Baton": micros(baton(form, shape, rows))}
        for name, make in LIBRARIES[form].items():
            try:
                times[name] = micros(make(rows, *SHAPES[shape], COPIES))
            except Exception as error:  # it is not installed, or does not take this shape
                times[name] = repr(error)[:60]
        print(f"{form}, {rows} rows, {shape}, µs:", *(f"{k} {v};" for k, v in times.items()))


if __name__ == "__main__":
    main()
