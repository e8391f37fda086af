"""How long any step takes, from a fit to the steps in a profile.

A step's time is a curve over its size, through the sizes that were measured, plus a price for
each token that attention reads. Drafts add two more curves: for a row's first, and for each other.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from baton.errors import SetupError
from baton.scheduler.drafting import DraftCosts
from baton_loadtest.simulator.profile import Profile, StepTime, Work


class Timing:
    def __init__(self, profile: Profile) -> None:
        decodes = [each for each in profile.steps if not each.work.chunks]
        prefills = [each for each in profile.steps if each.work.chunks]
        self._rows = sorted({each.work.rows for each in decodes})
        self._tokens = sorted({each.work.tokens for each in profile.lone_steps})
        if not decodes or not prefills or min(self._rows[:1] + self._tokens[:1], default=0) < 1:
            raise SetupError("The profile lacks decode or prefill steps: run `baton profile` anew.")
        times = [each.seconds for each in profile.steps + profile.lone_steps]
        times += [each.seconds for each in profile.drafted_steps]
        if min(times + [each.seconds for each in profile.requests]) <= 0:
            raise SetupError("The profile has a time of 0 or less: run `baton profile` anew.")

        table = [[*_weights(self._rows, each.work.rows), each.work.context] for each in decodes]
        times = [each.seconds for each in decodes]
        *self._decode_s, self._context_s = _fit(table, times, times)

        works, times = [each.work for each in prefills], [each.seconds for each in prefills]
        table = [[*_weights(self._tokens, w.rows + w.tokens), *_extras(w)] for w in works]
        rest = [each.seconds - each.work.context * self._context_s for each in prefills]
        prices = _fit(table, rest, times)
        self._prefill_s, self._extra_s = prices[: len(self._tokens)], prices[len(self._tokens) :]

        lone = profile.lone_steps
        self._launch_s = _fit(
            [[1, each.work.tokens] for each in lone],
            [each.seconds - self.step_s(each.work) for each in lone],
            [each.seconds for each in lone],
        )
        self._request_s = [0.0, 0.0]
        if profile.requests:
            table, rest = [], []
            for each in profile.requests:
                work = chunk_work(each.cached_tokens, each.prompt_tokens - each.cached_tokens)
                table.append([1, each.prompt_tokens])
                rest.append(each.seconds - self.step_s(work) - self.launch_s(work))
            self._request_s = _fit(table, rest, [each.seconds for each in profile.requests])
        if profile.speculation:
            self._fit_drafts(profile.drafted_steps)

    def _fit_drafts(self, steps: list[StepTime]) -> None:
        if not steps or any(not 0 < each.work.rows <= each.work.drafts for each in steps):
            raise SetupError("The profile lacks steps with drafts: run `baton profile` anew.")
        sizes = self._drafted_rows = sorted({each.work.rows for each in steps})
        table, rest = [], []
        for each in steps:
            rows, context = each.work.rows, each.work.context
            depth, weights = each.work.drafts / rows, _weights(sizes, rows)
            table.append([*weights, *(weight * (depth - 1) for weight in weights), context * depth])
            rest.append(each.seconds - self.decode_s(rows, context))
        *prices, self._draft_context_s = _fit(table, rest, [each.seconds for each in steps])
        self._first_s, self._further_s = prices[: len(sizes)], prices[len(sizes) :]

    def draft_costs(self) -> DraftCosts:
        """As a worker finds them when it starts, which is with no context."""
        plain = [self.decode_s(rows, 0) for rows in self._drafted_rows]
        first, further = (np.divide(each, plain) for each in (self._first_s, self._further_s))
        return DraftCosts(tuple(self._drafted_rows), tuple(first), tuple(further))

    def decode_s(self, rows: int, context: float, drafts: int = 0) -> float:
        plain_s = _curve(self._rows, self._decode_s, rows) + context * self._context_s
        return plain_s + self._drafts_s(rows, context, drafts)

    def _drafts_s(self, rows: int, context: float, drafts: int) -> float:
        if not drafts:
            return 0.0
        depth, sizes = drafts / rows, self._drafted_rows
        further_s = _curve(sizes, self._further_s, rows) * max(depth - 1, 0)
        return (
            _curve(sizes, self._first_s, rows) + further_s + context * depth * self._draft_context_s
        )

    def step_s(self, work: Work) -> float:
        if not work.chunks:
            return self.decode_s(work.rows, work.context, work.drafts) if work.rows else 0.0
        extra_s = sum([n * price for n, price in zip(_extras(work), self._extra_s, strict=True)])
        size_s = _curve(self._tokens, self._prefill_s, work.rows + work.tokens)
        extra_s += self._drafts_s(work.rows, work.context, work.drafts)
        return size_s + extra_s + work.context * self._context_s

    def launch_s(self, work: Work) -> float:
        """The host's time before a step, which shows only when the device is idle."""
        return self._launch_s[0] + work.tokens * self._launch_s[1] if work.chunks else 0.0

    def request_s(self, prompt_tokens: int) -> float:
        """What a first token spends in HTTP, in the router and in sockets."""
        return self._request_s[0] + prompt_tokens * self._request_s[1]


def chunk_work(history: int, tokens: int, rows: int = 0, context: int = 0) -> Work:
    return Work(rows, context, 1, tokens, history, tokens * (2 * history + tokens) // 2)


def _extras(work: Work) -> tuple[int, ...]:
    return work.rows, work.rows > 0, work.chunks - 1, work.history, work.pairs


def _curve(sizes: Sequence[int], values: Sequence[float], size: int) -> float:
    """Straight between the sizes, flat below them, and in proportion above them."""
    above = bisect_right(sizes, size)
    if not above:
        return values[0]
    if above == len(sizes):
        return values[-1] * size / sizes[-1]
    part = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
    return values[above - 1] + part * (values[above] - values[above - 1])


def _weights(sizes: Sequence[int], size: int) -> list[float]:
    """The share that each of a curve's values has in its value at `size`."""
    return [_curve(sizes, unit, size) for unit in np.eye(len(sizes)).tolist()]


def _fit(
    table: Sequence[Sequence[float]], wanted: Sequence[float], scales: Sequence[float]
) -> list[float]:
    """Least squares on errors relative to `scales`, with no price below zero."""
    matrix = np.array(table, float) / np.array(scales)[:, None]
    norms = np.linalg.norm(matrix, axis=0)
    prices, kept = np.zeros(len(norms)), norms > 0
    while kept.any():
        found = np.linalg.lstsq(matrix[:, kept] / norms[kept], np.divide(wanted, scales))[0]
        if found.min() >= 0:
            prices[kept] = found / norms[kept]
            break
        kept[np.flatnonzero(kept)[found.argmin()]] = False
    return prices.tolist()
