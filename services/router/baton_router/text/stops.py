"""Cuts streamed text at the first of a client's stop strings."""

from bisect import bisect_right
from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str] = (), keep: bool = False) -> None:
        self._strings = sorted(strings)
        self._keep = keep  # whether the stop string stays in the text
        self._held = ""  # what may be the start of a stop string
        self.armed = True  # false while a reply is shorter than `min_tokens`
        self.found: str | None = None  # the stop string that ended the text

    def feed(self, text: str, last: bool = False) -> str:
        """The text that is certain now and was not before."""
        if not self._strings:
            return text
        if self.found is not None:
            return ""
        text = self._held + text
        # The stop string that is complete first wins, so that token boundaries make no difference.
        ends = [(text.index(s) + len(s), -len(s)) for s in self._strings if s in text]
        if ends and self.armed:
            end, minus_length = min(ends)
            self.found = text[end + minus_length : end]
            return text[: end if self._keep else end + minus_length]
        # What is held only loses its front, so each character is tried as a beginning about once.
        certain = len(text) if last else 0
        while certain < len(text) and not self._begins_one(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def _begins_one(self, text: str) -> bool:
        after = bisect_right(self._strings, text)
        return after < len(self._strings) and self._strings[after].startswith(text)
