"""Which worker holds which prefix. It mirrors the workers' cache events and decides nothing."""

from dataclasses import dataclass, field
from typing import Self

from baton.cache.radix import RadixNode


class _Node(RadixNode):
    __slots__ = ("checkpoints", "pages", "salt")

    def __init__(self, parent: Self | None = None, tokens: bytes = b"", salt: str = "") -> None:
        super().__init__(parent, tokens)
        self.salt: str = parent.salt if parent else salt
        # By worker: how many of its checkpoints sit at this node's end, and at or below it.
        self.checkpoints: dict[str, int] = {}
        self.pages: dict[str, int] = {}

    def share_with(self, head: Self) -> None:
        head.pages = dict(self.pages)


@dataclass(frozen=True, slots=True)
class Match:
    """How far a prompt is known, by worker. Workers that know none of it are left out."""

    pages: dict[str, int] = field(default_factory=dict)
    checkpoints: dict[str, int] = field(default_factory=dict)
    known: int = 0  # where the prompt leaves the tree


class PrefixIndex:
    """One tree for each salt, shared by all workers, so a prefix is stored once."""

    def __init__(self) -> None:
        self._roots: dict[str, _Node] = {}
        self._nodes: dict[str, dict[int, _Node]] = {}

    def add(self, worker: str, checkpoint: int, salt: str, tokens: bytes, base: int = 0) -> None:
        """File a checkpoint after `tokens`, which continue the worker's checkpoint `base`."""
        nodes = self._nodes.setdefault(worker, {})
        if base:
            start = nodes[base]
        else:
            start = self._roots.get(salt) or self._roots.setdefault(salt, _Node(salt=salt))
        node, _ = start.insert(tokens)
        node.checkpoints[worker] = node.checkpoints.get(worker, 0) + 1
        for above in node.lineage():
            above.pages[worker] = above.pages.get(worker, 0) + 1
        self.remove(worker, checkpoint)
        nodes[checkpoint] = node

    def remove(self, worker: str, checkpoint: int) -> None:
        """An unknown checkpoint is ignored."""
        node = self._nodes.get(worker, {}).pop(checkpoint, None)
        if node is None:
            return
        _decrement(node.checkpoints, worker)
        for above in node.lineage():
            _decrement(above.pages, worker)
        while node.parent and not node.pages:
            node.detach()
            node = node.parent
        if node.parent is None:
            if not node.children and not node.checkpoints:
                del self._roots[node.salt]
        elif len(node.children) == 1 and not node.checkpoints:
            node.merge_into_child()

    def forget(self, worker: str) -> None:
        # Newest first: leaves go before their bases, and no long run is copied by a merge.
        for checkpoint in reversed(list(self._nodes.get(worker, ()))):
            self.remove(worker, checkpoint)
        self._nodes.pop(worker, None)

    def match(self, salt: str, tokens: bytes) -> Match:
        root = self._roots.get(salt)
        if root is None:
            return Match()
        path, known = root.walk(tokens)
        pages: dict[str, int] = {}
        checkpoints: dict[str, int] = {}
        for node in reversed(path):
            # Whoever holds a node holds its parent, so an equal count means nobody new.
            if len(node.pages) > len(pages):
                pages = dict.fromkeys(node.pages, min(node.end, known)) | pages
            if node.end <= known and not node.checkpoints.keys() <= checkpoints.keys():
                checkpoints = dict.fromkeys(node.checkpoints, node.end) | checkpoints
        return Match(pages, checkpoints, known)

    def __len__(self) -> int:
        """The number of checkpoints."""
        return sum(map(len, self._nodes.values()))

    def size(self) -> tuple[int, int]:
        """The nodes and the tokens that are stored. It walks every tree."""
        nodes, tokens, stack = 0, 0, list(self._roots.values())
        while stack:
            node = stack.pop()
            nodes, tokens = nodes + 1, tokens + node.end - node.start
            stack.extend(node.children.values())
        return nodes, tokens


def _decrement(counts: dict[str, int], worker: str) -> None:
    counts[worker] -= 1
    if not counts[worker]:
        del counts[worker]
