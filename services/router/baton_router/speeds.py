"""How fast placement takes the workers and their links to be, from what they have measured."""

from collections.abc import Collection, Iterable
from statistics import median_low

from baton.protocol.messages import Tier
from baton_router.fleet import WorkerView
from baton_router.trials import Trials

# For a fleet that has measured nothing. Only the ratios matter; these are a GPU's.
DEFAULT_TOKEN_S = 1 / 50_000
DEFAULT_STEP_S = 0.005
DEFAULT_LINK_BYTES_PER_S = 10e9
DEFAULT_TIER_BYTES_PER_S = {"host": 20e9, "disk": 2e9}


class Speeds:
    """For each request, call `begin`, read the speeds, and call `end` once it is placed."""

    def __init__(self) -> None:
        self.prefill_trials, self._link_trials = Trials(), Trials()

    def begin(self, workers: Collection[WorkerView], tokens: int, uncached_tokens: int) -> None:
        self.prefill_trials.begin(uncached_tokens, [worker.prefill_trust for worker in workers])
        self._link_trials.begin(tokens, [worker.link_trust for worker in workers])
        token_times = [worker.token_s for worker in workers if worker.token_s] or [DEFAULT_TOKEN_S]
        fixed_times = [worker.load.prefill_fixed_s for worker in workers] or [0.0]
        # A worker's step time is that of its last batch, however long ago that was.
        step_times = [step for worker in workers if (step := worker.load.decode_step_s)]
        # Medians, so that one worker's bad measurement does not set the whole fleet's prices.
        self.token_s = median_low(token_times)
        self.step_s = median_low(step_times or fixed_times) or DEFAULT_STEP_S
        self.best_prefill = min(fixed_times), min(token_times)  # what a worker on trial counts as

    def byte_s(self, sender: WorkerView) -> float:
        if sender.link_trust in self._link_trials.due:
            return 0.0
        return 1 / (sender.load.link_bytes_per_s or DEFAULT_LINK_BYTES_PER_S)

    def tier_byte_s(self, worker: WorkerView, tier: Tier) -> float:
        load = worker.load.tiers.get(tier)
        return 1 / ((load and load.bytes_per_s) or DEFAULT_TIER_BYTES_PER_S[tier])

    def end(self, prefill: WorkerView, senders: Iterable[WorkerView]) -> None:
        self.prefill_trials.end([prefill.prefill_trust])
        self._link_trials.end([sender.link_trust for sender in senders])
