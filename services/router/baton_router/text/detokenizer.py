"""Turns a reply's tokens into text as they come: whole characters only, cut at a stop string."""

from bisect import bisect_right
from codecs import utf_8_decode
from collections.abc import Sequence

from baton_router.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        hidden: frozenset[int] = frozenset(),
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self._spell = tokenizer.spell
        self._hidden = hidden
        self._stops = sorted(stops)
        self._keep_stop = keep_stop
        self._partial = b""  # the first bytes of a character
        self._held = ""  # what may be the start of a stop string
        self.length = 0  # of the text so far, with what is held
        self.stop: str | None = None  # the stop string that ended the text

    def feed(self, token: int, may_stop: bool = True) -> str:
        """The text that is certain now and was not before."""
        if token in self._hidden:
            return ""
        data = self._partial + self._spell(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        self.length += len(text)
        return self._cut(self._held + text, may_stop) if self._stops else text

    def end(self) -> str:
        if self.stop is not None:
            return ""
        return self._held + self._partial.decode(errors="replace")

    def _cut(self, text: str, may_stop: bool) -> str:
        # The stop string that is complete first wins, so that token boundaries make no difference.
        ends = [(text.index(stop) + len(stop), -len(stop)) for stop in self._stops if stop in text]
        if ends and may_stop:
            end, minus_length = min(ends)
            self.stop = text[end + minus_length : end]
            return text[: end if self._keep_stop else end + minus_length]
        # What is held only loses its front, so each character is tried as a beginning about once.
        certain = 0
        while certain < len(text) and not self._begins_a_stop(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def _begins_a_stop(self, text: str) -> bool:
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)
