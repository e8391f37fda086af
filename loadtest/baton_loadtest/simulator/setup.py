"""What all simulated workers are like: a profile, with the user's changes to it."""

from itertools import islice

from baton.cache.layout import DTYPE_BYTES, CacheLayout
from baton.errors import SetupError
from baton.loading.speculation import SpeculativeConfig
from baton.protocol.messages import Role
from baton.scheduler.drafters import HeadDrafter
from baton.scheduler.drafting import Drafting
from baton_loadtest.options import WorkerModelOptions
from baton_loadtest.simulator.profile import Profile
from baton_loadtest.simulator.timing import Timing, chunk_work
from baton_loadtest.slo import Slo
from baton_loadtest.workload import Workload

BUDGET_GRAIN = 128
BUSY_ROWS = 24  # the streams that a decode worker is taken to have while it prefills
HEADROOM = 0.7  # of the limit: some steps have more streams and longer prompts than the mean
SAMPLED_CONVERSATIONS = 2000


class Setup:
    def __init__(self, profile: Profile, options: WorkerModelOptions, workload: Workload) -> None:
        self.profile = profile
        self.options = options
        self.timing = Timing(profile)
        self.layout = layout = CacheLayout(profile.paged, profile.slot)
        if not layout.paged or any(t.dtype not in DTYPE_BYTES for t in layout.paged + layout.slot):
            raise SetupError("The profile's cache layout is not valid: run `baton profile` anew.")
        if options.disk_cache_size and not options.kv_offloading_size:
            raise SetupError("A disk works through host memory: give --kv-offloading-size too.")
        self.pages = layout.pages_for(options.kv_cache_tokens or 0) or profile.pages
        self.slots = (options.state_slots or profile.slots) if layout.slot else 0
        self.seats = min(profile.max_num_seqs, self.slots or profile.max_num_seqs)
        self.max_model_len = min(profile.max_model_len, self.pages * layout.page_tokens)
        self.draft_chance = self._draft_chance()
        self.budgets: dict[Role, int] = {
            "prefill": profile.max_num_batched_tokens,
            "decode": options.max_num_batched_tokens or self._gentle_budget(workload),
        }

    def drafting(self) -> Drafting | None:
        """A worker's own. Every row is offered drafts, as by a head: a reply here has no text."""
        if not (speculation := self.profile.speculation) or not self.options.acceptance_length:
            return None
        drafting = Drafting(HeadDrafter(), speculation.row_drafts, speculation.step_drafts)
        drafting.costs = self.timing.draft_costs()
        return drafting

    def _draft_chance(self) -> float:
        """That a draft is accepted, if those before it are."""
        if not (length := self.options.acceptance_length):
            return 0.0
        if not (speculation := self.profile.speculation):
            raise SetupError(
                "--acceptance-length needs a profile with drafts: run `baton profile` with the "
                "--speculative-config that the workers will have."
            )
        drafts = speculation.row_drafts
        if length > drafts + 1:
            raise SetupError(
                f"--acceptance-length is at most {drafts + 1}: the profile has {drafts} drafts."
            )
        config = SpeculativeConfig(
            method=speculation.method,
            num_speculative_tokens=drafts,
            synthetic_acceptance_length=length,
        )
        return config.synthetic_chance or 0.0

    def _gentle_budget(self, workload: Workload) -> int:
        """The most prompt tokens in a step that still leave its streams within the SLO.

        With the default budget, colocated serving would lose to a stall that one flag avoids.
        """
        most = self.profile.max_num_batched_tokens
        objectives = Slo.parse(workload.options.slo).latencies
        limits = [each.limit for each in objectives if each.metric in ("gap", "tpot")]
        if not limits:
            return most
        lengths = []
        for conversation in islice(workload, SAMPLED_CONVERSATIONS):
            length = sum(tokens for _, tokens in conversation.prefix)
            for turn in conversation.turns:
                length += sum(tokens for _, tokens in turn.pieces) + turn.output_tokens
                lengths.append(length)
        context = BUSY_ROWS * sum(lengths) // len(lengths)
        history = sum(length**2 // 2 for length in lengths) // sum(lengths)  # of the mean chunk
        for tokens in range(most, 2 * BUDGET_GRAIN, -BUDGET_GRAIN):
            if self.timing.step_s(
                chunk_work(history, tokens, BUSY_ROWS, context)
            ) <= HEADROOM * min(limits):
                return tokens
        return min(2 * BUDGET_GRAIN, most)
