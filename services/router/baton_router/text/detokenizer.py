"""Turns a reply's tokens into text as they come, in whole characters only."""

from codecs import utf_8_decode

from baton_router.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int] = frozenset()) -> None:
        self._spell = tokenizer.spell
        self._hidden = hidden
        self._partial = b""  # the first bytes of a character
        self.length = 0  # of the text so far

    def feed(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._partial + self._spell(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        self.length += len(text)
        return text

    def end(self) -> str:
        return self._partial.decode(errors="replace")
