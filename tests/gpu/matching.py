import torch

from tests.support.reference import score


def assert_match_in_bf16(folder, prompts, replies):
    """Over all the replies, on average no further from fp32 than twice `transformers`' own bf16.

    One short reply is too few numbers for that. But none may be far off by itself either.
    """
    ours, theirs = [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        exact, rounded = (
            torch.tensor(score(folder, prompt, reply.tokens, dtype, "cuda"))
            for dtype in (torch.float32, torch.bfloat16)
        )
        ours.append((torch.tensor(reply.logprobs) - exact).abs())
        theirs.append((rounded - exact).abs())
    allowed = 2 * torch.cat(theirs).mean()
    print(f"error in logprobs: {torch.cat(ours).mean():.4f}, and {allowed / 2:.4f} in transformers")
    assert torch.cat(ours).mean() <= allowed
    assert max(errors.mean() for errors in ours) <= 3 * allowed
    return torch.cat(ours)
