"""Default flags on a small card, which is this GPU with the rest of its memory taken."""

import re

import pytest
import torch

from baton.engine.sizing import GIB
from benchmarks.shapes import write_shape
from tests.support.reference import random_prompt
from tests.support.servers import BATON, Client, Process

L4_BYTES = 22 * GIB


@pytest.fixture
def utilization():
    """Leaves an L4's memory free, and gives the flag's value that is the default share of it."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(max(free - L4_BYTES, 0), dtype=torch.uint8, device="cuda")
    yield 0.9 * L4_BYTES / total
    del ballast
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "shape", ["qwen3.5-4b", pytest.param("qwen3.5-9b", marks=pytest.mark.thorough)]
)
def test_a_small_card_serves_a_full_batch_and_full_prefill_steps(shape, utilization, tmp_path):
    """With the flag of `make serve`, which must find that only one copy of the model fits."""
    command = [*BATON, "serve", write_shape(shape, tmp_path), "--load-format", "dummy"]
    command += ["--port", 0, "--device", "cuda:0", "--prefer-split"]
    command += ["--gpu-memory-utilization", utilization]
    with Process(command) as server:
        client = Client(server.wait_for_output(r"is serving .* at (http://\S+)")[1])
        seats, tokens = map(int, re.search(r"(\d+) sequences and (\d+) ", server.output).groups())
        assert seats < 256 and tokens < 8192
        with client.http:
            (before,) = client.workers()
            # The long prompt's steps are full, and the rest decode beside them, with logprobs.
            prompts = [random_prompt(20, seed) for seed in range(seats)] + [random_prompt(16000)]
            replies = client.complete_all(prompts, 100, temperature=1.0, logprobs=5)
            assert [len(reply.tokens) for reply in replies] == [100] * len(prompts)
            client.assert_clean()
            assert [worker["id"] for worker in client.workers()] == [before["id"]]
