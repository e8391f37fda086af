"""Images on the CUDA path, in chunks that cut through them, against `transformers`."""

import torch

from tests.gpu.conftest import QWEN
from tests.support.images import ask, build_seeing_qwen, errors, noise, part, saved
from tests.support.servers import serve


def test_replies_to_images_match(tmp_path):
    folder = build_seeing_qwen(tmp_path, **QWEN)
    flags = "--prefill", 0, "--dtype", "bfloat16", "--max-num-batched-tokens", 100
    flags += "--kv-cache-tokens", 16384, "--state-slots", 32
    ours, theirs = [], []
    with serve(folder, *flags, "--max-num-seqs", 4) as client:
        for seed in range(3):
            images = [noise(50, 21, seed), noise(70, 130, seed)]
            reply = ask(client, "look", *(part(saved(each)) for each in images), max_tokens=40)
            exact, rounded = (
                errors(folder, reply, images, dtype, "cuda")
                for dtype in (torch.float32, torch.bfloat16)
            )
            ours.append(exact.abs())
            theirs.append((rounded - exact).abs())
    assert torch.cat(ours).mean() <= 2 * torch.cat(theirs).mean()
