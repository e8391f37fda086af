"""What a worker checks of a job itself, since one bad index on a GPU would end every stream.

A logit_bias is checked where it is built, which is once for all the choices of a request.
"""

import numpy as np

from baton.protocol.adapters import digest_in
from baton.protocol.messages import Job
from baton.protocol.tokens import TOKEN_BYTES, count


def objection_to(job: Job, vocab: int, max_model_len: int, sees: bool) -> str | None:
    sampling, length = job.sampling, count(job.tokens)
    if len(job.tokens) % TOKEN_BYTES or not 0 < job.prompt_len <= length:
        return "the prompt is empty or malformed"
    if length - job.prompt_len >= sampling.max_tokens:
        return "max_tokens leaves nothing to generate"
    if job.prompt_len + sampling.max_tokens > max_model_len:
        return f"the prompt and max_tokens together are over the limit of {max_model_len} tokens"
    if digest_in(job.salt) != job.adapter:  # an older router passes on any salt
        return "the salt belongs to the cache of another adapter"
    if job.images and not sees:
        return "the worker has loaded no vision tower"
    text, end = np.frombuffer(job.tokens, np.uint32).copy(), 0
    for image in job.images:
        if (
            not end <= image.start < image.end < job.prompt_len
            or sampling.prompt_logprobs is not None
        ):
            return "the images overlap or end the prompt, or come with prompt logprobs"
        text[image.start : image.end], end = 0, image.end
    if text.max() >= vocab:
        return f"the prompt has a token id outside the vocabulary of {vocab}"
    if not all(0 <= token < vocab for token in sampling.stop_tokens):
        return f"a stop token is outside the vocabulary of {vocab}"
    if min(sampling.logprobs or 0, sampling.prompt_logprobs or 0) < 0:
        return "logprobs cannot be negative"
    if not (
        0 <= sampling.temperature < 1e30 and 0 < sampling.top_p <= 1 and 0 <= sampling.min_p <= 1
    ):
        return "temperature, top_p or min_p is out of range"
    if not (-(1 << 63) <= sampling.seed < 1 << 63 and 0 <= sampling.choice < 1 << 63):
        return "the seed does not fit in 64 bits"
    return None
