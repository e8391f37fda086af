"""Shortens a prompt where the request asks for that: by tokens, or by its oldest messages."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

import msgspec

from baton_router.api.exchange import encode
from baton_router.api.sampling import SamplingBody
from baton_router.text.chat import Turn
from baton_router.text.prompt import Prompt

# Clients count or cut a text because it is too long, so the model's limit won't do for it.
MOST_TOKENS = 2**21

_IMAGE_CHARS = 4096  # what an image weighs in choosing where to cut


def kept_tokens(length: int, body: SamplingBody, room: int) -> slice:
    """Of a prompt, under `truncate_prompt_tokens`. `room` is what the reply leaves."""
    most = max(room, 1) if body.truncate_prompt_tokens == -1 else body.truncate_prompt_tokens
    if most is None or most >= length:
        return slice(0, length)
    return slice(0, most) if body.truncation_side == "right" else slice(length - most, length)


def truncated(prompt: Prompt, kept: slice) -> Prompt:
    """An image stays whole or goes whole, and cannot end the prompt."""
    start, stop = kept.start, kept.stop
    if stop - start == len(prompt.tokens):
        return prompt
    for image in prompt.images:
        if image.start < start < image.end:
            start = image.end
    for image in reversed(prompt.images):
        if image.start < stop <= image.end:
            stop = image.start
    return replace(
        prompt,
        tokens=prompt.tokens[start:stop],
        hints=tuple(hint - start for hint in prompt.hints if start < hint < stop),
        reasoning=prompt.reasoning if stop == len(prompt.tokens) else "closed",
        images=tuple(
            msgspec.structs.replace(image, start=image.start - start)
            for image in prompt.images
            if start <= image.start < stop
        ),
    )


def latest_turns(turns: list[Turn], step: int, fits: Callable[[list[Turn]], bool]) -> list[Turn]:
    """Without the oldest, but with the system's and with the question that a tool loop is on.

    They go in portions of `step` characters, so that the next requests of the chat begin alike
    and find their prefix cached. If nothing fits, the shortest form is returned.
    """
    system = list(takewhile(lambda turn: turn.role == "system", turns))
    rest = turns[len(system) :]
    starts = [at for at, turn in enumerate(rest) if turn.role in ("user", "assistant")]
    cuts, dropped, due = [], 0, 0
    for at, turn in enumerate(rest):
        if turn.role in ("user", "assistant") and (dropped >= due or at == starts[-1]):
            cuts.append(at)
            due = dropped + step
        dropped += _size(turn)

    def from_(cut: int) -> list[Turn]:
        asked = [turn for turn in rest[:cut] if turn.role == "user"]
        return [*system, *(asked[-1:] if rest[cut].role != "user" else []), *rest[cut:]]

    if not cuts or fits(turns):
        return turns
    return from_(cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda at: fits(from_(at)))])


def _size(turn: Turn) -> int:
    texts = sum(len(part) if isinstance(part, str) else _IMAGE_CHARS for part in turn.parts)
    return texts + len(turn.reasoning or "") + len(encode(turn.calls))
