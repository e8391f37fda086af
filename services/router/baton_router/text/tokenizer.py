"""Text to tokens exactly as the model does it, and tokens to bytes. It loads no torch."""

import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders, normalizers

from baton.errors import SetupError
from baton.loading.vocabulary import CHAR_OF_BYTE, TIKTOKEN, Tiktoken, read_tiktoken
from baton_router.text.calls import BAR

# Written into the middle of a control token, it hides the token from the tokenizer's search for
# them. The normalizer, which runs after that search, takes it out again. Clients cannot guess it.
_DISGUISE = "z" + secrets.token_hex(8)
_SLICE_CHARS = 2**19
_SEARCH_CHARS = 2**16
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {char: byte for byte, char in CHAR_OF_BYTE.items()}


class TooManyTokens(Exception):
    """A text was found to be over the limit before all of it had been tokenized."""


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        tiktoken = read_tiktoken(folder)
        self.pretrained = _load(folder, tiktoken)
        self.sorts_tools = tiktoken is not None  # their keys, as Kimi's code does for its template
        backend = self._backend = self.pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.special = frozenset(token.content for token in added.values() if token.special)
        self.special_ids = frozenset(self.added[text] for text in self.special)
        self._byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        self._bytes = {id: text.encode() for text, id in self.added.items()}

        # A token that is searched for after normalization would be found in spite of its disguise.
        backend.add_tokens(
            [
                AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    special=token.special,
                    normalized=False,
                )
                for token in added.values()
                if token.normalized and (token.special or token.content.startswith(("<", BAR)))
            ]
        )
        unmask = normalizers.Replace(_DISGUISE, "")
        own = backend.normalizer
        backend.normalizer = unmask if own is None else normalizers.Sequence([unmask, own])

    def encode(self, text: str, add_special: bool = False, limit: int | None = None) -> list[int]:
        """Releases the GIL. It may return more than `limit` tokens, but never far more."""
        if limit is not None and len(text) > _SLICE_CHARS:
            # Tokenizing takes about 100 bytes of memory per character, so count in slices first.
            count = 0
            for start in range(0, len(text), _SLICE_CHARS):
                count += len(self.encode(text[start : start + _SLICE_CHARS]))
                if count > 1.01 * limit:
                    raise TooManyTokens
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode_batch([tokens], skip_special_tokens=False)[0]

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self._backend.id_to_token(token) or ""

    def spell(self, token: int) -> bytes:
        """What the token adds to a text. Nothing, for the rows that pad a model's vocabulary."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._to_bytes(self.piece(token))
        return known

    def _to_bytes(self, piece: str) -> bytes:
        if self._byte_level and all(char in _BYTE_OF for char in piece):
            return bytes(_BYTE_OF[char] for char in piece)
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if not piece or self._backend.decoder is None:
            return piece.encode()
        # SentencePiece decoders drop the space that begins a text, so the piece must not be first.
        return self._backend.decoder.decode(["a", piece])[1:].encode()


class Disguise:
    """Rewrites text so that the given control tokens in it are encoded as ordinary characters."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # One disguise after each first character also covers tokens that overlap.
        starts: dict[str, list[str]] = {}
        for token in tokens:
            if len(token) > 1:
                starts.setdefault(token[0], []).append(re.escape(token[1:]))
        choices = [f"{re.escape(first)}(?={'|'.join(rests)})" for first, rests in starts.items()]
        self._pattern = re.compile("|".join(choices) or "(?!)")
        self._longest = max((len(rest) for rests in starts.values() for rest in rests), default=0)

    def __call__(self, value: Any) -> Any:
        """Takes any JSON value."""
        if isinstance(value, str):
            return self._disguised(value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return value

    def _disguised(self, text: str) -> str:
        """In slices, because a search holds the GIL until it finds something."""
        parts = []
        for start in range(0, len(text), _SEARCH_CHARS):
            end = start + _SEARCH_CHARS
            cuts = [
                match.end() for match in self._pattern.finditer(text, start, end + self._longest)
            ]
            edges = [start, *(cut for cut in cuts if cut <= end), end]
            parts.append(_DISGUISE.join([text[a:b] for a, b in pairwise(edges)]))
        return "".join(parts)


def _load(folder: Path, tiktoken: Tiktoken | None) -> Any:
    if not tiktoken and not (folder / "tokenizer.json").is_file():
        raise SetupError(
            f"{folder} has no tokenizer.json or {TIKTOKEN}: copy it from the model's repository."
        )
    # Reading tokenizer.json directly is not the same: for some models `transformers` rebuilds the
    # pre-tokenizer, and it takes added tokens from tokenizer_config.json too.
    with _torch_hidden():
        from transformers import AutoTokenizer

        try:
            if tiktoken:
                return _load_converted(folder, tiktoken)
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the Rust library raises a bare Exception
            reason = str(error).strip().partition("\n")[0]
            raise SetupError(f"Cannot load the tokenizer in {folder}: {reason}") from None


def _load_converted(folder: Path, tiktoken: Tiktoken) -> Any:
    """From a folder of its own, where `transformers` finds nothing to convert in its own way."""
    from transformers import PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as scratch:
        for file in folder / "tokenizer_config.json", *folder.glob("chat_template.*"):
            shutil.copy(file, scratch)
        Path(scratch, "tokenizer.json").write_text(tiktoken.tokenizer_json(), encoding="utf-8")
        return PreTrainedTokenizerFast.from_pretrained(scratch)


@contextmanager
def _torch_hidden() -> Iterator[None]:
    """`transformers` imports torch if it finds it, at the cost of seconds and 250 MB."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]
