"""Decides which pool is short, and by how much. Plain values only: no sockets and no clock.

Latency alone cannot tell. When prefill is short, routers let decode workers prefill, and TPOT
suffers. When decode is full, handoffs wait, and TTFT suffers. So each pool is sized by its own
load, and a missed target counts against the pool that caused it.
"""

from collections import deque
from dataclasses import dataclass
from statistics import fmean

from baton.protocol.messages import Role
from baton_planner.options import PolicyOptions
from baton_planner.pool import Pool
from baton_planner.reading import ROLES, Reading, percentile

BUSY_PREFILL = 0.7  # the share of its time that a prefill worker should compute
LIGHT_PREFILL = 0.25
FULL_DECODE = 0.8  # the share of its memory or seats that a decode worker should use
JAMMED_DECODE = 0.9  # from here on, what waits there is waiting for room
LIGHT_STREAMS = 4.0
SPILL = 0.1  # decode workers that prefill for more of their time are doing the other pool's work
CATCH_UP_S = 300.0  # in which a backlog should be gone
TRIFLE = 0.05  # of a worker, which is not worth starting one


@dataclass(frozen=True)
class Decision:
    size: int
    reason: str


@dataclass(frozen=True)
class _Signals:
    """One window of readings."""

    work: float  # workers' worth of prompt tokens arriving
    backlog: float  # seconds of one worker's time
    spill: float
    streams: float
    room: float  # decode workers' worth of memory or seats, waiting sequences included
    jammed: bool
    ttft: float
    tpot: float


class Policy:
    def __init__(self, options: PolicyOptions) -> None:
        self._options = options
        self._prefill = Pool(options.min_prefill, options.max_prefill, LIGHT_PREFILL, options)
        self._decode = Pool(options.min_decode, options.max_decode, LIGHT_STREAMS, options)
        self._readings: deque[Reading] = deque()
        self._changed_at = 0.0

    def decide(self, reading: Reading | None, wanted: dict[Role, int]) -> dict[Role, Decision]:
        """`reading` is None if no router answered. `wanted` counts starting workers too."""
        if reading is None or not reading.pools["decode"].ready:
            self._readings.clear()
            self._prefill.interrupt()
            self._decode.interrupt()
            return self._keep(wanted)
        ready = {role: reading.pools[role].ready for role in ROLES}
        if not self._readings or any(self._readings[-1].pools[r].ready != ready[r] for r in ROLES):
            self._changed_at = reading.time
        self._readings.append(reading)
        start = reading.time - self._options.window
        if self._readings[0].time > start:
            return self._keep(wanted)
        while self._readings[1].time <= start:
            self._readings.popleft()
        return self._size(reading.time, self._signals(), wanted, ready)

    def _keep(self, wanted: dict[Role, int]) -> dict[Role, Decision]:
        pools = zip(ROLES, (self._prefill, self._decode), strict=True)
        return {role: Decision(pool.bound(wanted[role]), "its bounds") for role, pool in pools}

    def _size(
        self, now: float, seen: _Signals, wanted: dict[Role, int], ready: dict[Role, int]
    ) -> dict[Role, Decision]:
        prefill, decode, options = self._prefill, self._decode, self._options
        ttft_miss, tpot_miss = seen.ttft / options.ttft, seen.tpot / options.tpot
        may_grow = ready["prefill"] < prefill.most
        prefillers = ready["prefill"] or ready["decode"]
        spills = may_grow and seen.spill > SPILL and seen.work > LIGHT_PREFILL * ready["prefill"]

        # A miss teaches nothing while workers are on their way, or if a backlog explains it.
        starting = any(wanted[role] > ready[role] for role in ROLES)
        if starting or seen.backlog > options.ttft * prefillers:
            self._changed_at = max(self._changed_at, now - options.window)
        if now - self._changed_at >= 2 * options.window:
            if ttft_miss > 1 and not seen.jammed:
                prefill.learn(now, seen.work, prefillers, ttft_miss)
            if tpot_miss > 1 and spills:
                prefill.learn(now, seen.work, prefillers, 1 / (1 - min(seen.spill, 0.5)))
            elif tpot_miss > 1:
                decode.learn(now, seen.streams, ready["decode"], tpot_miss)

        catch_up = 0 if seen.jammed else seen.backlog / CATCH_UP_S
        for_prompts = max(seen.work / BUSY_PREFILL + catch_up, prefill.need(now, seen.work))
        # Streams pile up while their worker prefills, and will not once prefill has grown.
        own = 1 - seen.spill if spills else 1
        for_streams = own * max(seen.room / FULL_DECODE, decode.need(now, seen.streams))
        # What the prefill pool may not grow for is left to decode workers.
        left_over = min(for_prompts, seen.work / LIGHT_PREFILL) - prefill.most

        sizes = (
            prefill.size(
                now,
                wanted["prefill"],
                ready["prefill"],
                need=max(for_prompts - TRIFLE, 0),
                hold=min(ready["prefill"] * ttft_miss, seen.work / LIGHT_PREFILL),
            ),
            decode.size(
                now,
                wanted["decode"],
                ready["decode"],
                need=max(for_streams, left_over),
                hold=min(ready["decode"] * tpot_miss, seen.streams / LIGHT_STREAMS),
            ),
        )
        reasons = (
            f"prompts keep {seen.work:.2f} workers busy, {seen.backlog:.1f} s of them are queued, "
            f"and TTFT is {seen.ttft:.3g} s",
            f"{seen.streams:.0f} streams fill {seen.room:.2f} workers, which prefill "
            f"{seen.spill:.0%} of the time, and TPOT is {seen.tpot:.3g} s",
        )
        return dict(zip(ROLES, map(Decision, sizes, reasons), strict=True))

    def _signals(self) -> _Signals:
        first, *readings = self._readings
        last, seconds = readings[-1], readings[-1].time - first.time
        decoding = [reading.pools["decode"] for reading in readings]
        rates = [last.pools[role].tokens_per_s for role in ROLES]
        token_s = 1 / (rates[0] or rates[1]) if any(rates) else 0.0

        def queued(reading: Reading) -> float:
            return sum(pool.queued_tokens for pool in reading.pools.values())

        done = sum(pool.prefilled_tokens for each in readings for pool in each.pools.values())
        spilled = sum(pool.prefilled_tokens / pool.ready for pool in decoding)
        percent = self._options.percentile
        return _Signals(
            work=max(done + queued(last) - queued(first), 0) * token_s / seconds,
            backlog=queued(last) * token_s,
            spill=min(spilled / rates[1] / seconds, 1) if rates[1] else 0,
            streams=fmean(pool.running for pool in decoding),
            room=self._room(),
            jammed=any(pool.fullness >= JAMMED_DECODE for pool in decoding),
            ttft=percentile((each.ttft for each in readings), percent),
            # A long reply's TPOT may tell of minutes ago, and the gaps show whether that is over.
            tpot=min(
                percentile((each.tpot for each in readings), percent),
                percentile((each.gaps for each in readings), percent),
            ),
        )

    def _room(self) -> float:
        """A queue needs room only once. It is the queue's growth that shows a lasting lack."""
        first, *later = (reading.pools["decode"] for reading in self._readings)
        last, used = later[-1], fmean(pool.ready * pool.fullness for pool in later)
        if last.fullness < JAMMED_DECODE:
            return used
        seconds = self._readings[-1].time - self._readings[0].time
        ended = sum(reading.tpot.total() for reading in list(self._readings)[1:])
        unserved = last.waiting - first.waiting + last.waiting * seconds / CATCH_UP_S
        return used * (1 + min(unserved / max(ended, 1), last.waiting / max(last.running, 1)))
