"""Prints the PTX of Mamba-2's scan for an H100, as it is launched for Bamba-9B."""

import importlib

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from baton.engine.packer import Packer, shape_for
from baton.kernels.recurrent import RecurrentMemory
from tests.kernels.harness import DEVICE
from tests.kernels.test_mamba2 import make_spec

module = importlib.import_module("baton.kernels.cuda.mamba2")


def compile_only(kernel, _, *arguments, num_warps=4, num_stages=3, **constants):
    constants["OVERLAP"] = True
    types = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    options = {"num_warps": num_warps, "num_stages": num_stages}
    print(triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["ptx"])


if __name__ == "__main__":
    module.launch, module.convolve = compile_only, lambda inputs, *_: inputs
    spec = make_spec(128, 1, 64, 128)
    x = torch.empty((64, spec.inner + spec.channels + spec.heads), dtype=torch.bfloat16)
    batch = Packer(64, 64, 1, 1, DEVICE).batch(shape_for(64, 0, 1, 1))
    module.mamba2(x, spec, RecurrentMemory(torch.empty((2, 4096)), *[None] * 5), batch)
