"""A radix tree over packed tokens. It owns the shape; subclasses hang their own data on nodes."""

from collections.abc import Iterator
from typing import Self

from baton.protocol.tokens import count, cut, shared_length


class RadixNode:
    """Stands for the tokens from `start` to `end` of every prefix that passes through it."""

    __slots__ = ("children", "end", "parent", "tokens")

    def __init__(self, parent: Self | None = None, tokens: bytes = b"") -> None:
        self.parent = parent
        self.tokens = tokens
        self.end: int = (parent.end if parent else 0) + count(tokens)
        self.children: dict[bytes, Self] = {}
        if parent:
            parent.children[cut(tokens, 0, 1)] = self

    @property
    def start(self) -> int:
        return self.end - count(self.tokens)

    def walk(self, tokens: bytes) -> tuple[list[Self], int]:
        """Follow `tokens`, which continue this node: the nodes entered and the position reached.

        The position may lie inside the last node.
        """
        path: list[Self] = []
        node, position = self, self.end
        while position == node.end:
            offset = position - self.end
            child = node.children.get(cut(tokens, offset, offset + 1))
            if child is None:
                break
            position += shared_length(child.tokens, tokens, offset)
            path.append(node := child)
        return path, position

    def insert(self, tokens: bytes) -> tuple[Self, bool]:
        """The node that ends with `tokens`, which continue this node, and if it is a new leaf."""
        path, position = self.walk(tokens)
        node = path[-1] if path else self
        if position < node.end:
            node = node._split(position)
        rest = cut(tokens, position - self.end)
        return (type(self)(node, rest), True) if rest else (node, False)

    def lineage(self) -> Iterator[Self]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def detach(self) -> None:
        """Take a leaf out of the tree."""
        assert self.parent and not self.children
        del self.parent.children[cut(self.tokens, 0, 1)]

    def merge_into_child(self: Self) -> None:
        """Take out a node with one child, which inherits its tokens."""
        assert self.parent
        (child,) = self.children.values()
        child.absorb(self)
        child.tokens = self.tokens + child.tokens
        child.parent = self.parent
        self.parent.children[cut(self.tokens, 0, 1)] = child

    def share_with(self, head: Self) -> None:
        """Hook: `head` has just been split off the front of this node."""

    def absorb(self, head: Self) -> None:
        """Hook: this node is about to take over its parent `head`."""

    def _split(self, position: int) -> Self:
        length = position - self.start
        head = type(self)(self.parent, cut(self.tokens, 0, length))
        self.parent, self.tokens = head, cut(self.tokens, length)
        head.children[cut(self.tokens, 0, 1)] = self
        self.share_with(head)
        return head
