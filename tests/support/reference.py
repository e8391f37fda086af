"""What `transformers` answers, and what it means for a reply to match it."""

import random
from functools import cache

import torch
import transformers

from baton_launcher.reference import with_norms_in_its_dtype

TOLERANCE = 1e-3


def random_prompt(length, seed=0, vocab_size=2048):
    """Token ids, with no special token among them."""
    draw = random.Random(f"{length}/{seed}")
    return [draw.randrange(300, vocab_size) for _ in range(length)]


@cache
def load(folder, dtype=torch.float32, device="cpu"):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype=dtype)
    return with_norms_in_its_dtype(model).to(device).eval()


@torch.inference_mode()
def distributions(folder, prompt, reply, dtype=torch.float32, device="cpu"):
    """[len(reply), vocabulary]: the logprobs that each token of `reply` was chosen from."""
    tokens = torch.tensor([[*prompt, *reply[:-1]]], device=device)
    output = load(folder, dtype, device)(tokens, use_cache=False, logits_to_keep=len(reply))
    return output.logits[0].float().log_softmax(-1).cpu()


def score(folder, prompt, reply, dtype=torch.float32, device="cpu"):
    """The teacher-forced logprob of each token of `reply`."""
    rows = distributions(folder, prompt, reply, dtype, device)
    return rows[range(len(reply)), list(reply)].tolist()


@torch.inference_mode()
def logprobs_in(model, prompt, reply):
    """The same from a model that is loaded already."""
    tokens = torch.tensor([[*prompt, *reply[:-1]]], device=model.device)
    logits = model(tokens, use_cache=False, logits_to_keep=len(reply)).logits[0]
    return logits.float().log_softmax(-1).cpu()[range(len(reply)), list(reply)]


@torch.inference_mode()
def greedy(folder, prompt, count):
    """The next `count` tokens, going on past any end token."""
    output = load(folder).generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=-1,
        pad_token_id=0,
    )
    return output[0, len(prompt) :].tolist()


def assert_matches(folder, prompt, reply, logprobs=None, *, sampled=False, device="cpu"):
    """In fp32: each token is the likeliest, unless `sampled`, and its logprob is within 1e-3.

    One teacher-forced pass shows as much as generating would. Of two tokens so close that rounding
    decides between them, either counts as the likeliest.
    """
    assert reply, "the reply is empty"
    rows = distributions(folder, prompt, reply, device=device)
    expected = rows[range(len(reply)), list(reply)]
    if not sampled:
        wrong = (rows.max(-1).values - expected > TOLERANCE / 10).nonzero().flatten().tolist()
        assert not wrong, (
            f"after a prompt of {len(prompt)}, token {wrong[0]} is {reply[wrong[0]]}, "
            f"not {int(rows[wrong[0]].argmax())}"
        )
    if logprobs is not None:
        assert len(logprobs) == len(reply)
        error = (torch.tensor(logprobs) - expected).abs()
        assert error.max() <= TOLERANCE, (
            f"after a prompt of {len(prompt)}, the logprob of token {int(error.argmax())} "
            f"is off by {float(error.max()):.2g}"
        )


def assert_matches_in_bf16(folder, prompt, reply, logprobs, device="cpu"):
    """On average no further from fp32 than twice `transformers`' own bf16."""
    exact = torch.tensor(score(folder, prompt, reply, torch.float32, device))
    theirs = (torch.tensor(score(folder, prompt, reply, torch.bfloat16, device)) - exact).abs()
    ours = (torch.tensor(logprobs) - exact).abs()
    assert ours.mean() <= 2 * theirs.mean(), (
        f"logprobs are off by {ours.mean():.3g}, and those of transformers by {theirs.mean():.3g}"
    )
