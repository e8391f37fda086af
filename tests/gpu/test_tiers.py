"""The tiers' copies on a GPU: pinned memory, their own streams, and steps running beside them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.cache.layout import CacheLayout, CacheTensor
from baton.engine.pools import Pools
from baton.offload.copier import RankCopier
from tests.gpu.matching import assert_match_in_bf16
from tests.support.copies import assert_copies_round_trip
from tests.support.reference import random_prompt
from tests.support.servers import serve


def test_host_memory_is_pinned():
    layout = CacheLayout((CacheTensor("keys", "bfloat16", 1, (64,)),))
    copier = RankCopier(Pools(layout, 1, 0, 1, torch.device("cuda")), 8, layout.page_bytes)
    assert copier._host.is_pinned()
    copier.close()


def test_copies_of_many_batches_are_whole_when_they_report_their_end():
    assert_copies_round_trip("cuda", heads=64, pages=200)


@pytest.mark.parametrize("family", ["wide_qwen", "wide_llama"])
def test_turns_match_from_both_tiers_while_copies_run_beside_steps(family, request, tmp_path):
    folder = request.getfixturevalue(family)
    flags = "--dtype", "bfloat16", "--kv-cache-tokens", 4096, "--state-slots", 8, "--prefill", 0
    flags += (
        "--max-num-batched-tokens",
        1024,
        "--kv-offloading-size",
        4,
        "--disk-cache-dir",
        tmp_path,
    )
    prompts, replies = [random_prompt(700 + seed, seed) for seed in range(16)], []

    def take_turns(client, turns):
        def converse(prompt):
            for _ in range(turns):
                replies.append(reply := client.complete(prompt, 20, temperature=1.0))
                prompt = [*prompt, *reply.tokens, *random_prompt(30)]
            return prompt

        with ThreadPoolExecutor(len(prompts)) as pool:
            prompts[:] = pool.map(converse, prompts)
        client.assert_clean()
        return client.workers()[0]["tiers"]

    with serve(folder, *flags) as client:
        assert take_turns(client, 3)["host"]["loaded_tokens"] > 16 * 700
        client.process.signal(signal.SIGTERM)
        assert client.process.wait() == 0
    with serve(folder, *flags) as client:
        assert take_turns(client, 1)["disk"]["loaded_tokens"] > 12 * 700
    assert_match_in_bf16(folder, [reply.prompt for reply in replies], replies)
