"""A worker's prefix tree: which prefixes it holds, and which checkpoint to give up first.

Every leaf is a checkpoint, so no page is kept that none can reach. A model with attention only
has checkpoints too, without a slot: there they are just the units of eviction.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import Self

from baton.cache.layout import CacheLayout
from baton.cache.ledger import Ledger
from baton.cache.radix import RadixNode
from baton.cache.ranking import Ranking
from baton.protocol.messages import Cached, CacheEvent, Evicted

# A checkpoint's retention halves this many times while the whole cache turns over once.
HALVINGS_PER_TURNOVER = 4
MAX_CREDITED_HITS = 15


class Node(RadixNode):
    """Holds the pages that its tokens touch. It may share its first with its parent."""

    __slots__ = ("checkpoint", "pages", "tree")

    def __init__(self, parent: Self | None = None, tokens: bytes = b"") -> None:
        super().__init__(parent, tokens)
        self.pages: list[int] = []
        self.checkpoint: Checkpoint | None = None
        if parent:
            self.tree: PrefixTree = parent.tree

    def share_with(self, head: Self) -> None:
        size = self.tree.layout.page_tokens
        whole = head.end // size - head.start // size
        straddling = self.pages[whole : whole + 1] if head.end % size else []
        head.pages, self.pages = self.pages[:whole] + straddling, self.pages[whole:]
        self.tree.pages.hold(straddling)

    def absorb(self, head: Self) -> None:
        if head.end % self.tree.layout.page_tokens:
            self.tree.pages.drop(head.pages[-1:])
            del head.pages[-1:]
        self.pages = head.pages + self.pages


@dataclass(eq=False, slots=True)
class Checkpoint:
    id: int
    node: Node
    salt: str
    slot: int  # 0 for a model with attention only
    used_at: float
    hits: int = 0
    retention: float = 0.0  # the lowest is evicted first

    def tokens(self) -> bytes:
        return b"".join(node.tokens for node in reversed(list(self.node.lineage())))


@dataclass(slots=True)
class Match:
    shared: int = 0  # how far the tokens follow the tree
    resume: int = 0  # how far of that needs no computing
    pages: Sequence[int] = ()  # of the shared tokens
    passed: Sequence[Checkpoint] = ()  # on the way; the last makes `resume` possible

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.passed[-1] if self.passed else None

    @property
    def slot(self) -> int:
        return self.checkpoint.slot if self.checkpoint else 0


class PrefixTree:
    def __init__(self, layout: CacheLayout, pages: Ledger, slots: Ledger) -> None:
        self.layout = layout
        self.pages = pages
        self.slots = slots
        self.events: list[CacheEvent] = []
        self.checkpoints: dict[int, Checkpoint] = {}
        self.on_filed: Callable[[Checkpoint, bytes], None] | None = None  # a new one, its tokens
        self._roots: dict[str, Node] = {}
        self._ranked = Ranking()
        self._leaves = Ranking()  # only these free pages
        self._last_id = 0
        self._clock = 0.0  # in halvings
        self._slot_tokens = layout.slot_bytes * layout.page_tokens / layout.page_bytes

    def match(self, salt: str, tokens: bytes) -> Match:
        root = self._roots.get(salt)
        path, shared = root.walk(tokens) if root else ([], 0)
        pages: list[int] = []
        for node in path:
            pages[node.start // self.layout.page_tokens :] = node.pages
        del pages[self.layout.pages_for(shared) :]
        if path and not self.layout.slot:
            keeper = path[-1].checkpoint or next(_nearest_below(path[-1]))
            return Match(shared, shared, pages, [keeper])
        passed = [node.checkpoint for node in path if node.checkpoint and node.end <= shared]
        return Match(shared, passed[-1].node.end if passed else 0, pages, passed)

    def credit(self, match: Match, hints: Sequence[int]) -> None:
        """Count a use of the checkpoint resumed from, and of any that a later prompt will want."""
        for checkpoint in match.passed:
            wanted = checkpoint is match.checkpoint or checkpoint.node.end in hints
            if wanted and checkpoint.id in self.checkpoints:
                self._touch(checkpoint)

    def file(self, salt: str, tokens: bytes, pages: Sequence[int], slot: int) -> Checkpoint:
        """Keep `slot` as the state after exactly `tokens`, unless the tree has that state."""
        if salt not in self._roots:
            self._roots[salt] = Node()
            self._roots[salt].tree = self
        node, is_new = self._roots[salt].insert(tokens)
        if is_new:
            first = node.start // self.layout.page_tokens
            node.pages = list(pages[first : self.layout.pages_for(node.end)])
            self.pages.hold(node.pages)
            if node.parent and node.parent.checkpoint:
                self._leaves.discard(node.parent.checkpoint.id)
        if node.checkpoint:
            self._touch(node.checkpoint)
            return node.checkpoint
        self._last_id += 1
        self._tick()
        node.checkpoint = Checkpoint(self._last_id, node, salt, slot, self._clock)
        self.checkpoints[self._last_id] = node.checkpoint
        if slot:
            self.slots.hold([slot])
        for checkpoint in (node.checkpoint, *_nearest_below(node)):
            self._appraise(checkpoint)
        self.events.append(_announce(node.checkpoint))
        if self.on_filed:
            self.on_filed(node.checkpoint, tokens)
        return node.checkpoint

    def evict(self, checkpoint: Checkpoint) -> None:
        node = checkpoint.node
        node.checkpoint = None
        del self.checkpoints[checkpoint.id]
        self._ranked.discard(checkpoint.id)
        self._leaves.discard(checkpoint.id)
        self.events.append(Evicted(checkpoint.id))
        if checkpoint.slot:
            self.slots.drop([checkpoint.slot])
        for below in _nearest_below(node):
            self._appraise(below)
        while node.parent and not node.children and not node.checkpoint:
            self.pages.drop(node.pages)
            node.detach()
            node = node.parent
        if not node.parent:
            if not node.children:
                del self._roots[checkpoint.salt]
        elif node.checkpoint:
            self._appraise(node.checkpoint)  # it may be a leaf now
        elif len(node.children) == 1:
            node.merge_into_child()

    def evict_for_pages(self, count: int) -> None:
        """Evict until `count` pages are free. The caller knows that enough are available."""
        users, checkpoints = self.pages.users, self.checkpoints
        while self.pages.free < count:
            # A leaf whose last page is in use frees nothing, though it may hide one that would.
            idle = (id for id in self._leaves if not users[checkpoints[id].node.pages[-1]])
            self.evict(checkpoints[next(idle, None) or next(iter(self._leaves))])

    def evict_for_slot(self, saving: int | None = None) -> bool:
        """Free one slot. For a checkpoint that saves `saving` tokens, evict only a lesser one."""
        if self.slots.free:
            return True
        victim = self.victim(saving) if self.slots.cached else None
        if victim:
            self.evict(victim)
        return victim is not None

    def victim(self, saving: int | None = None) -> Checkpoint | None:
        """The least checkpoint whose slot is not in use, unless it beats one that saves so much."""
        ranked = (self.checkpoints[id] for id in self._ranked)
        victim = next((each for each in ranked if not self.slots.users[each.slot]), None)
        if victim and saving is not None and victim.retention > self._clock + self._worth(saving):
            # Time passes for a refused checkpoint too, or a stale cache would keep out all others.
            self._tick()
            return None
        return victim

    def deepest_first(self) -> list[Checkpoint]:
        """In this order they can be evicted with no merging of nodes."""
        return sorted(self.checkpoints.values(), key=attrgetter("node.end"), reverse=True)

    def take_events(self) -> list[CacheEvent]:
        events, self.events = self.events, []
        return events

    def snapshot(self) -> list[CacheEvent]:
        """The events that build this tree from nothing."""
        return [_announce(checkpoint) for checkpoint in reversed(self.deepest_first())]

    def _tick(self) -> None:
        self._clock += HALVINGS_PER_TURNOVER / max(len(self.checkpoints), HALVINGS_PER_TURNOVER)

    def _touch(self, checkpoint: Checkpoint) -> None:
        checkpoint.used_at = self._clock
        checkpoint.hits += 1
        self._appraise(checkpoint)

    def _worth(self, saving: int) -> float:
        """log2 of the tokens saved per token's weight of memory, the slot included."""
        return math.log2(saving / (saving + self._slot_tokens))

    def _appraise(self, checkpoint: Checkpoint) -> None:
        base = _base_of(checkpoint.node)
        saving = checkpoint.node.end - (base.node.end if base else 0)
        proven = math.log2(1 + min(checkpoint.hits, MAX_CREDITED_HITS))
        checkpoint.retention = checkpoint.used_at + self._worth(saving) + proven
        self._ranked.put(checkpoint.id, checkpoint.retention)
        if not checkpoint.node.children:
            self._leaves.put(checkpoint.id, checkpoint.retention)


def _base_of(node: Node) -> Checkpoint | None:
    assert node.parent
    return next((above.checkpoint for above in node.parent.lineage() if above.checkpoint), None)


def _nearest_below(node: Node) -> Iterator[Checkpoint]:
    stack = list(node.children.values())
    while stack:
        below = stack.pop()
        if below.checkpoint:
            yield below.checkpoint
        else:
            stack.extend(below.children.values())


def _announce(checkpoint: Checkpoint) -> Cached:
    base = _base_of(checkpoint.node)
    nodes = takewhile(lambda node: not base or node is not base.node, checkpoint.node.lineage())
    tokens = b"".join(node.tokens for node in reversed(list(nodes)))
    return Cached(checkpoint.id, base.id if base else 0, checkpoint.salt, tokens)
