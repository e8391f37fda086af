"""What a router knows of one model's workers. Plain values only: no sockets and no clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from baton.loading.identity import Identity, differences
from baton.protocol.messages import TIERS, Cached, CacheEvent, Load, Peer, Tier, WorkerInfo
from baton_router.index import PrefixIndex
from baton_router.trials import Trust

Fingerprint = frozenset[tuple[str, str]]


class WorkerView:
    """A worker's last Load, plus the pending sequences that the Load does not show yet."""

    def __init__(self, info: WorkerInfo, load: Load, foreign: str | None = None) -> None:
        self.info = info
        self.foreign = foreign  # how its model differs from the router's
        self.id = info.id
        self.peer = Peer(info.id, info.address)
        self.fingerprint: Fingerprint = frozenset(info.pairing.items())
        # A reply may go on, though from its tokens alone, with a draft head more or less.
        self.weights: Fingerprint = frozenset(info.fingerprint.items())
        self.features = frozenset(info.features)
        self.load = load
        self.draining = False
        self.cut_off: set[str] = set()  # workers that it lately failed to hand off to
        self.prefill_trust, self.link_trust = Trust(), Trust()
        self._pending: dict[int, tuple[int, int]] = {}
        self._sent: dict[int, None] = {}
        self._pending_prefill = 0
        self._pending_tokens = 0
        self.report(load)

    def report(self, load: Load) -> None:
        accepted = load.accepted_jobs - self.load.accepted_jobs
        self.load = load
        self.draining |= load.draining
        self.token_s = 1 / load.prefill_tokens_per_s if load.prefill_tokens_per_s else 0.0
        self.prefill_trust.report(load.prefill_tokens_per_s)
        self.link_trust.report(load.link_bytes_per_s)
        # Other routers' jobs count too, which drops a pending one up to a round trip early.
        for sequence in list(islice(self._sent, max(accepted, 0))):
            self.release(sequence)
        self._derive()

    def drain(self) -> None:
        self.draining = True
        self._derive()

    def add_pending(self, sequence: int, *, prefill: int, tokens: int) -> None:
        """Count a sequence of `tokens` that is on its way, with `prefill` of them to compute."""
        self.release(sequence)
        self._pending[sequence] = (prefill, tokens)
        self._pending_prefill += prefill
        self._pending_tokens += tokens
        self._derive()

    def sent(self, sequence: int) -> None:
        """The sequence's job has left, so it is pending until `accepted_jobs` counts it."""
        self._sent[sequence] = None

    def release(self, sequence: int) -> None:
        self._sent.pop(sequence, None)
        if pending := self._pending.pop(sequence, None):
            self._pending_prefill -= pending[0]
            self._pending_tokens -= pending[1]
            self._derive()

    def _derive(self) -> None:
        # Stored, not computed on demand, because each placement reads them for every worker.
        load, info = self.load, self.info
        unserved = load.waiting + len(self._pending)
        self.available = not (self.draining or load.stalled)
        self.sequences = load.running + unserved
        self.queued_tokens = load.queued_tokens + self._pending_prefill
        self.spare_sequences = info.max_num_seqs - self.sequences
        if info.slot_bytes:
            slots = load.slots.free + load.slots.cached - unserved
            self.spare_sequences = min(self.spare_sequences, slots)
        pages = load.pages.free + load.pages.cached - len(self._pending)
        self.spare_tokens = pages * info.page_tokens - self._pending_tokens
        self.free_share = load.pages.free / (load.pages.total or 1)


@dataclass(slots=True)
class Group:
    """Workers with one fingerprint. State moves only inside a group."""

    prefill: dict[str, WorkerView] = field(default_factory=dict)
    decode: dict[str, WorkerView] = field(default_factory=dict)


class Fleet:
    def __init__(self) -> None:
        self.identity: Identity = {}  # of the model
        self.workers: dict[str, WorkerView] = {}  # those that serve it
        self.foreign: dict[str, WorkerView] = {}  # the others, which are only listed
        self.groups: dict[Fingerprint, Group] = {}
        self.cached = PrefixIndex()  # on the devices
        self.stored = {tier: PrefixIndex() for tier in TIERS}
        # Prompts that are placed and not yet prefilled, each filed under its sequence's number.
        self.promised = PrefixIndex()

    def join(self, info: WorkerInfo, load: Load, foreign: str = "") -> WorkerView:
        """`foreign` says why the worker is not this model's, if that is known already."""
        if not foreign and (differing := differences(info.identity, self.identity)):
            foreign = f"it serves another model or tokenizer: {'; '.join(differing)}"
        if foreign:
            view = self.foreign[info.id] = WorkerView(info, load, foreign)
            return view
        view = self.workers[info.id] = WorkerView(info, load)
        group = self.groups.setdefault(view.fingerprint, Group())
        (group.decode if info.role == "decode" else group.prefill)[info.id] = view
        return view

    def leave(self, view: WorkerView) -> None:
        if self.foreign.pop(view.id, None):
            return
        del self.workers[view.id]
        group = self.groups[view.fingerprint]
        del (group.decode if view.info.role == "decode" else group.prefill)[view.id]
        if not group.decode and not group.prefill:
            del self.groups[view.fingerprint]
        for index in self.cached, self.promised, *self.stored.values():
            index.forget(view.id)

    def apply(
        self, view: WorkerView, events: Iterable[CacheEvent], tier: Tier | None = None
    ) -> None:
        index = self.stored[tier] if tier else self.cached
        for event in events:
            if isinstance(event, Cached):
                index.add(view.id, event.id, event.salt, event.tokens, event.base)
            else:
                index.remove(view.id, event.id)

    def why_unused(self, view: WorkerView) -> str | None:
        """What keeps a healthy worker from ever getting a request, if anything does."""
        if view.foreign or view.info.role == "decode":
            return view.foreign
        decoders = self.groups[view.fingerprint].decode.values()
        if not view.info.can_hand_off:
            return "it has no NIXL, so it cannot hand off"
        if not decoders:
            return "no decode worker has its weights and cache layout"
        if not any(decoder.info.can_hand_off for decoder in decoders):
            return "its decode workers have no NIXL, so they cannot take a handoff"
        return None

    def mismatches(self, view: WorkerView) -> list[str]:
        """For each other group, a line that names the fields in which this worker differs."""
        lines = []
        for fingerprint, group in self.groups.items():
            if fingerprint != view.fingerprint:
                ours, theirs = view.info.pairing, dict(fingerprint)
                fields = ", ".join(
                    f"{name} ({ours.get(name)} against {theirs.get(name)})"
                    for name in sorted(ours | theirs)
                    if ours.get(name) != theirs.get(name)
                )
                other = next(iter(group.decode or group.prefill))
                lines.append(f"workers {view.id} and {other} differ in {fields}")
        return lines
