"""Makes up the prompts of a conversation, as token ids or as chat messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from baton_loadtest.workload import Conversation, Piece, Turn

REWRITTEN_TOKENS = 4  # of a prompt's end, which a chat template spells anew on the next turn

# Short and common, so that each is one token for most tokenizers.
_WORDS = """air art back bad bank bed big bit black blue board boat body book box boy car card care
case cat city class club cold cost cut dark day deal deep dog door dream drive end eye face fact
fall farm fast field film fire fish food foot form free game girl gold good green group hair half
hand hard head heart high home hope hot hour house idea job key kind king land law life light line
list long love low map mind moon name new news night note old open page park part plan play point
rain red rest road rock room rule sea ship show side song star step stone sun team time town tree
wall water way week wind word work""".split()  # noqa: SIM905

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class Author:
    """Another `nonce` gives other tokens, so that no run hits an earlier one's cache."""

    nonce: str
    vocab: int = 30000

    def tokens(self, pieces: Iterable[Piece]) -> Tokens:
        low = self.vocab // 30  # many vocabularies begin with special tokens and single bytes
        return low + self._noise(pieces) % (self.vocab - low)

    def words(self, pieces: Iterable[Piece]) -> str:
        return " ".join([_WORDS[n] for n in (self._noise(pieces) % len(_WORDS)).tolist()])

    def _noise(self, pieces: Iterable[Piece]) -> Tokens:
        runs = [shake_128(f"{self.nonce} {name}".encode()).digest(2 * n) for name, n in pieces]
        return np.frombuffer(b"".join(runs), np.uint16).astype(np.int32)


class TokenDialogue:
    def __init__(self, author: Author, conversation: Conversation, keeps_replies: bool) -> None:
        self._author = author
        self._keeps_replies = keeps_replies
        self._tokens = author.tokens(conversation.prefix)

    def ask(self, turn: Turn) -> Tokens:
        self._tokens = np.concatenate([self._tokens, self._author.tokens(turn.pieces)])
        return self._tokens

    def hear(self, turn: Turn, reply: Sequence[int]) -> None:
        """Without the reply's ids, made-up ones take their place."""
        kept, length = self._tokens, turn.output_tokens
        if self._keeps_replies and reply:
            added = np.array(reply, np.int32)
        else:
            if not self._keeps_replies:
                kept = kept[:-REWRITTEN_TOKENS]
            length += len(self._tokens) - len(kept)
            added = self._author.tokens([(f"reply to {turn.pieces}", length)])
        self._tokens = np.concatenate([kept, added])


class ChatDialogue:
    def __init__(self, author: Author, conversation: Conversation) -> None:
        self._author = author
        self._messages: list[dict[str, str]] = []
        if conversation.prefix:
            self._messages.append({"role": "system", "content": author.words(conversation.prefix)})

    def ask(self, turn: Turn) -> list[dict[str, str]]:
        self._messages.append({"role": "user", "content": self._author.words(turn.pieces)})
        return self._messages

    def hear(self, turn: Turn, reply: str) -> None:
        reply = reply or self._author.words([(f"reply to {turn.pieces}", turn.output_tokens)])
        self._messages.append({"role": "assistant", "content": reply})
