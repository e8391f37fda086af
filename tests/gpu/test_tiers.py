"""The tiers' copies on a GPU: pinned memory, their own streams, and steps running beside them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from baton.cache.layout import CacheLayout, CacheTensor
from baton.engine.pools import Pools
from baton.engine.staging import download, upload
from baton.offload.copier import RankCopier
from tests.gpu.matching import assert_match_in_bf16
from tests.support.copies import assert_copies_round_trip
from tests.support.reference import random_prompt
from tests.support.servers import serve

CRAMPED = "--dtype", "bfloat16", "--kv-cache-tokens", 4096, "--state-slots", 8, "--prefill", 0
CRAMPED += "--max-num-batched-tokens", 1024


def test_host_memory_is_pinned():
    layout = CacheLayout((CacheTensor("keys", "bfloat16", 1, (64,)),))
    copier = RankCopier(Pools(layout, 1, 0, 1, torch.device("cuda")), 8, layout.page_bytes)
    assert copier._host.is_pinned()
    copier.close()


def test_a_steps_copies_pass_a_load_that_is_under_way():
    """And they keep their memory until they have run, however many are queued."""
    device, large = torch.device("cuda"), torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    target, loading, stepping = large.cuda(), torch.cuda.Stream(), torch.cuda.Stream()
    for copies in 0, 20:  # the first turn compiles and allocates
        with torch.cuda.stream(loading):
            for _ in range(copies):
                target.copy_(large, non_blocking=True)
        with torch.cuda.stream(stepping):
            torch.cuda._sleep(10**7)
            found = [download(upload(np.arange(n, n + 9), device)) for n in range(20)]
        stepping.synchronize()
        assert loading.query() != bool(copies)
        assert [each.tolist() for each in found] == [[*range(n, n + 9)] for n in range(20)]
        del found
        download(target[:4])
    loading.synchronize()


def test_many_copies_are_whole_when_they_report_their_end():
    assert_copies_round_trip("cuda", heads=64, pages=200)


class Chats:
    """More of them than the pools hold."""

    def __init__(self, count=16):
        self.prompts, self.replies = [random_prompt(700 + seed, seed) for seed in range(count)], []

    def take_turns(self, client, turns):
        def converse(prompt):
            for _ in range(turns):
                self.replies.append(reply := client.complete(prompt, 20, temperature=1.0))
                prompt = [*prompt, *reply.tokens, *random_prompt(30)]
            return prompt

        with ThreadPoolExecutor(len(self.prompts)) as pool:
            self.prompts = list(pool.map(converse, self.prompts))
        client.assert_clean()
        return client.workers()[0]["tiers"]

    def assert_match(self, folder):
        assert_match_in_bf16(folder, [reply.prompt for reply in self.replies], self.replies)


def test_host_memory_is_used_by_default(wide_llama):
    chats = Chats(8)  # the default is four times the pools, and has to hold them all
    with serve(wide_llama, *CRAMPED) as client:
        assert chats.take_turns(client, 3)["host"]["loaded_tokens"] > 8 * 700
    chats.assert_match(wide_llama)


def test_turns_match_from_both_tiers_while_copies_run_beside_steps(wide_qwen, tmp_path):
    chats, flags = Chats(), (*CRAMPED, "--kv-offloading-size", 4, "--disk-cache-dir", tmp_path)
    with serve(wide_qwen, *flags) as client:
        assert chats.take_turns(client, 3)["host"]["loaded_tokens"] > 16 * 700
        client.process.signal(signal.SIGTERM)
        assert client.process.wait() == 0
    with serve(wide_qwen, *flags) as client:
        assert chats.take_turns(client, 1)["disk"]["loaded_tokens"] > 12 * 700
    chats.assert_match(wide_qwen)
