"""The host tier's accounts: which prefixes host memory has, and in which blocks.

A block is as large as a page, and a slot takes several. So pages and checkpoints share one
budget, in whatever proportion the traffic asks for.
"""

from baton.cache.layout import ALIGNMENT, CacheLayout
from baton.cache.memory import Holding, Memory
from baton.cache.tree import Checkpoint, Match
from baton.parallel.rank import Rank


def blocks_per_slot(*shards: CacheLayout) -> int:
    return -(-sum(each.slot_bytes for each in shards) // sum(each.page_bytes for each in shards))


class HostCache:
    def __init__(self, layout: CacheLayout, size: int, rank: Rank | None = None) -> None:
        """`size` is in bytes, over all ranks. Each rank has its share of every block."""
        self.layout = layout
        self.shards = [layout.shard(each) for each in (rank or Rank()).all()]
        self._per_slot = blocks_per_slot(*self.shards)
        # A rank that has more of the slot than of the page needs wider blocks than its pages.
        unit = max(self._per_slot, 1) * ALIGNMENT
        self.rank_block_bytes = [
            max(own.page_bytes, -(-own.slot_bytes // unit) * ALIGNMENT) for own in self.shards
        ]
        self.block_bytes = sum(self.rank_block_bytes)
        blocks = size // self.block_bytes
        self._memory = Memory(layout, blocks, blocks // max(self._per_slot, 1))
        self._slot_blocks: dict[int, list[int]] = {}
        self.blocks = self._memory.pages
        self.tree = self._memory.tree

    def size(self) -> tuple[int, int]:
        """Its bytes, and those of them in use."""
        total = self.blocks.total
        return total * self.block_bytes, (total - self.blocks.free) * self.block_bytes

    def slot_blocks(self, slot: int) -> list[int]:
        return self._slot_blocks[slot] if slot else []

    def pin(self, match: Match) -> Holding:
        """Keep all that it takes to resume from a match."""
        return self._memory.pin(match.pages[: self.layout.pages_for(match.resume)], match.slot)

    def lacks(self, match: Match, tokens: int) -> int:
        """The blocks that a prefix of `tokens` would add."""
        held = min(match.shared, tokens) // self.layout.page_tokens
        return self.layout.pages_for(tokens) - held + self._per_slot

    def allocate(self, match: Match, tokens: int, saving: int | None) -> tuple[Holding, int] | None:
        """Room for a prefix of `tokens`, and how many of its leading pages are here already.

        For a checkpoint that saves `saving` tokens, only a lesser one makes way.
        """
        memory = self._memory
        held = min(match.shared, tokens) // self.layout.page_tokens
        holding = memory.pin(match.pages[:held])
        missing = self.layout.pages_for(tokens) - held
        if not self._make_room(missing + self._per_slot, saving):
            memory.release(holding)
            return None
        holding.pages.extend(self.blocks.take(missing))
        if self._per_slot:
            (holding.slot,) = memory.slots.take(1)
            self._slot_blocks[holding.slot] = self.blocks.take(self._per_slot)
        return holding, held

    def release(self, holding: Holding) -> None:
        self._memory.release(holding)
        self._free_if_unused(holding.slot)

    def evict(self, checkpoint: Checkpoint) -> None:
        self.tree.evict(checkpoint)
        self._free_if_unused(checkpoint.slot)

    def _make_room(self, blocks: int, saving: int | None) -> bool:
        if self.blocks.available + self._memory.slots.cached * self._per_slot < blocks:
            return False
        while self.blocks.free < blocks:
            if not (victim := self.tree.victim(saving)):
                return False
            self.evict(victim)
            saving = None  # having evicted one, it must not give up
        return True

    def _free_if_unused(self, slot: int) -> None:
        if slot and self._memory.slots.is_free(slot):
            self.blocks.release(self._slot_blocks.pop(slot))
