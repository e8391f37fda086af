"""Sends what a request's choices share over a connection once, and not with each of their jobs.

Both ends remember the last job of each group. The next one omits the images and the rules for
its logits, and the prompt too if it is the same. The receiving end puts its own back in, so all
the choices refer to one copy. Only the sending end decides when to forget, and says so in a Ping.
"""

from time import monotonic
from typing import Any

from msgspec.structs import replace

from baton.protocol.messages import Generate, Job, Ping
from baton.protocol.peers import Offer
from baton.protocol.tokens import cut

IDLE_S = 30.0
KEPT_BYTES = 256 << 20
_BIAS_ENTRY_BYTES = 100  # in a dict
_RULES: dict[str, Any] = {
    "grammar": None,
    "logit_bias": {},
    "allowed_token_ids": b"",
    "bad_words": (),
}


class Shortener:
    def __init__(self) -> None:
        # By group, the longest unused first: the prompt, the bytes kept, and the time.
        self._sent: dict[str, tuple[bytes, int, float]] = {}

    def shorten(self, message: Any) -> Any:
        if isinstance(message, Ping):
            return Ping(self._forget())
        if not isinstance(message, Generate | Offer) or not message.job.group:
            return message
        job = message.job
        prompt, last = _prompt(job), self._sent.pop(job.group, None)
        self._sent[job.group] = prompt, _size(job), monotonic()
        if last is None:
            return message
        sampling = replace(job.sampling, **_RULES)
        job = replace(job, sampling=sampling, images=(), omits="shared")
        if prompt == last[0]:
            job = replace(job, tokens=cut(job.tokens, job.prompt_len), omits="shared and prompt")
        return replace(message, job=job)

    def _forget(self) -> tuple[str, ...]:
        kept, forgotten = sum(size for _, size, _ in self._sent.values()), []
        for group, (_, size, sent_at) in list(self._sent.items()):
            if kept <= KEPT_BYTES and monotonic() - sent_at < IDLE_S:
                break
            del self._sent[group]
            forgotten.append(group)
            kept -= size
        return tuple(forgotten)


class Restorer:
    def __init__(self) -> None:
        self._last: dict[str, Job] = {}

    def restore(self, message: Any) -> Any:
        if isinstance(message, Ping):
            for group in message.forget:
                self._last.pop(group, None)
        if not isinstance(message, Generate | Offer) or not message.job.group:
            return message
        job = message.job
        if job.omits != "nothing":
            if (last := self._last.get(job.group)) is None:
                raise ConnectionError("a job refers to one that was never sent")
            rules = {name: getattr(last.sampling, name) for name in _RULES}
            sampling = replace(job.sampling, **rules)
            tokens = job.tokens if job.omits == "shared" else _prompt(last) + job.tokens
            job = replace(
                job, tokens=tokens, sampling=sampling, images=last.images, omits="nothing"
            )
        self._last[job.group] = job
        return replace(message, job=job)


def _prompt(job: Job) -> bytes:
    return cut(job.tokens, 0, job.prompt_len)


def _size(job: Job) -> int:
    sampling, images = job.sampling, sum(len(image.data) for image in job.images)
    rules = len(sampling.grammar or "") + _BIAS_ENTRY_BYTES * len(sampling.logit_bias)
    rules += len(sampling.allowed_token_ids) + _BIAS_ENTRY_BYTES * len(sampling.bad_words)
    return len(job.tokens) + images + rules
