"""The one owner of a worker's pages and slots: they are taken together and returned together."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from baton.cache.layout import CacheLayout
from baton.cache.ledger import Ledger
from baton.cache.tree import Match, PrefixTree


@dataclass(eq=False, slots=True)
class Holding:
    """One use of some pages and a slot (0 for none). Release it exactly once."""

    pages: "array[int]"
    slot: int = 0

    @property
    def slots(self) -> list[int]:
        return [self.slot] if self.slot else []


class Memory:
    def __init__(self, layout: CacheLayout, pages: int, slots: int, caching: bool = True) -> None:
        self.layout = layout
        self.caching = caching
        self.pages = Ledger(pages)
        self.slots = Ledger(slots if layout.slot else 0)
        self.tree = PrefixTree(layout, self.pages, self.slots)

    def pin(self, pages: Iterable[int] = (), slot: int = 0) -> Holding:
        """Keep memory that is in use or cached from being handed out."""
        holding = Holding(array("i", pages), slot)
        self.pages.use(holding.pages)
        self.slots.use(holding.slots)
        return holding

    def release(self, holding: Holding) -> None:
        self.pages.release(holding.pages)
        self.slots.release(holding.slots)

    def allocate(self, tokens: int, shared: Iterable[int] = (), spare: int = 0) -> Holding | None:
        """Room for `tokens` that starts with the `shared` pages, if `spare` pages then remain."""
        holding = self._allocate_pages(tokens, shared, spare, need_slot=bool(self.layout.slot))
        if holding and self.layout.slot:
            self.tree.evict_for_slot()
            (holding.slot,) = self.slots.take(1)
        return holding

    def resume(self, match: Match, tokens: int, spare: int = 0) -> tuple[Holding, Holding] | None:
        """Room for `tokens`, and the checkpoint to continue from: a slot, and a partly filled page.

        The page is shared, so the caller copies it into the holding before it writes there.
        """
        whole = match.resume // self.layout.page_tokens
        checkpoint = self.pin(match.pages[whole : self.layout.pages_for(match.resume)], match.slot)
        if match.slot and not self.slots.available and self.slots.users[match.slot] == 1:
            # The checkpoint has the last slot. Running sequences win, so this one moves into it.
            holding = self._allocate_pages(tokens, match.pages[:whole], spare, need_slot=False)
            if holding and match.checkpoint:
                self.slots.use(checkpoint.slots)
                holding.slot = checkpoint.slot
                if match.checkpoint.id in self.tree.checkpoints:
                    self.tree.evict(match.checkpoint)
        else:
            holding = self.allocate(tokens, match.pages[:whole], spare)
        if holding is None:
            self.release(checkpoint)
            return None
        return holding, checkpoint

    def grow(self, holding: Holding) -> bool:
        """Add one page."""
        if not self.pages.available:
            return False
        self.tree.evict_for_pages(1)
        holding.pages.extend(self.pages.take(1))
        return True

    def allocate_checkpoint(self, saving: int) -> Holding | None:
        """A slot for a checkpoint that saves `saving` tokens, unless all have better uses."""
        if not self.tree.evict_for_slot(saving):
            return None
        return Holding(array("i"), self.slots.take(1)[0])

    def quarantine(self, holding: Holding, shared: int) -> Holding:
        """Release the first `shared` pages and set the rest aside, since a peer may write there."""
        self.pages.release(holding.pages[:shared])
        exposed = Holding(holding.pages[shared:], holding.slot)
        self.pages.quarantine(exposed.pages)
        self.slots.quarantine(exposed.slots)
        return exposed

    def lift_quarantine(self, exposed: Holding) -> None:
        self.pages.lift_quarantine(exposed.pages)
        self.slots.lift_quarantine(exposed.slots)

    def _allocate_pages(
        self, tokens: int, shared: Iterable[int], spare: int, need_slot: bool
    ) -> Holding | None:
        if need_slot and not self.slots.available:
            return None
        holding = self.pin(shared)
        missing = self.layout.pages_for(tokens) - len(holding.pages)
        if self.pages.available < missing + spare:
            self.release(holding)
            return None
        self.tree.evict_for_pages(missing)
        holding.pages.extend(self.pages.take(missing))
        return holding
