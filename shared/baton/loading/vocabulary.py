"""Reads Kimi's `tiktoken.model`, and writes the `tokenizer.json` that gives the same ids.

The file has only the tokens. How text is split before they merge is in the model's remote code,
which Baton does not run. `transformers` converts the file with another pattern, and so other ids.
"""

import base64
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from baton.errors import SetupError

TIKTOKEN = "tiktoken.model"
_KIMI_CLASS = "TikTokenTokenizer"
_RESERVED = 256  # ids after the file's own, for control tokens

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPLITS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def _byte_alphabet() -> dict[int, str]:
    """Byte-level vocabularies write a printable byte as itself and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {
        byte: chr(256 + n) for n, byte in enumerate(others)
    }


CHAR_OF_BYTE = _byte_alphabet()


class ControlToken(msgspec.Struct):
    content: Annotated[str, msgspec.Meta(min_length=1)]
    special: bool = False


class _Config(msgspec.Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, ControlToken] = {}


@dataclass(frozen=True)
class Tiktoken:
    pieces: dict[str, int]  # in the byte-level alphabet, by rising id
    controls: dict[int, ControlToken]

    def tokenizer_json(self) -> str:
        """tiktoken merges the neighbours that make the lowest id, so merges go in the ids' order.

        Of a token's several splits only one can ever come up, so their order does not matter.
        """
        pieces = self.pieces
        merges = [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]
        exact = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        split = {"type": "Split", "pattern": {"Regex": "|".join(_SPLITS)}, "behavior": "Isolated"}
        to_bytes = dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
        steps = [split | {"invert": False}, {"type": "ByteLevel"} | to_bytes]
        tokenizer = {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": token.content, "special": token.special} | exact
                for id, token in self.controls.items()
            ],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[-1],
            # As in tiktoken, a word that is a token is taken whole, even if no merge leads to it.
            "model": {"type": "BPE", "vocab": pieces, "merges": merges, "ignore_merges": True},
        }
        return msgspec.json.encode(tokenizer).decode()


def read_tiktoken(folder: Path) -> Tiktoken | None:
    """None if the model's tokenizer is of another kind.

    It wins over a tokenizer.json beside it, which may have been converted with the wrong pattern.
    """
    path = folder / TIKTOKEN
    if not path.is_file():
        return None
    config = _read_config(folder / "tokenizer_config.json")
    if config.tokenizer_class != _KIMI_CLASS:
        if (folder / "tokenizer.json").is_file():
            return None
        raise SetupError(
            f"Baton knows how to split text only for Kimi's {TIKTOKEN}, and the "
            f"tokenizer_config.json in {folder} does not name its class, {_KIMI_CLASS}: "
            "copy that file from the model's repository, or add a tokenizer.json."
        )
    pieces = _read_pieces(path)
    reserved, named = range(len(pieces), len(pieces) + _RESERVED), config.added_tokens_decoder
    if outside := [id for id in named if id not in reserved]:
        raise SetupError(
            f"{path} has {len(pieces)} tokens, but tokenizer_config.json names the id "
            f"{outside[0]}, which is not among the next {_RESERVED}: download both again."
        )
    controls = {
        id: named.get(id, ControlToken(f"<|reserved_token_{id}|>", True)) for id in reserved
    }
    # `tokenizers` would give such a name no id of its own, and shift all the later ones.
    if len({token.content for token in controls.values()} - pieces.keys()) < _RESERVED:
        raise SetupError(
            f"The tokenizer_config.json in {folder} gives a control token the text of another "
            "token: give each its own."
        )
    return Tiktoken(pieces, controls)


def _read_config(path: Path) -> _Config:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _Config, str_keys=True)
    except FileNotFoundError:
        return _Config()
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}.") from None


def _read_pieces(path: Path) -> dict[str, int]:
    def refusal(problem: object) -> SetupError:
        return SetupError(f"Cannot read {path} ({problem}): download it again.")

    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise refusal(error) from None
    if lines and lines[0].startswith("version https://git-lfs"):
        raise SetupError(f"{path} is only a pointer of Git LFS: run `git lfs pull`.")
    ids = {}
    for number, line in enumerate(lines, 1):
        if fields := line.split():
            try:
                encoded, id = fields
                token = base64.b64decode(encoded, validate=True)
                ids[token.decode("latin-1").translate(CHAR_OF_BYTE)] = int(id)
            except ValueError:
                raise refusal(f"line {number} is not a token in base64 and its id") from None
    pieces = dict(sorted(ids.items(), key=lambda item: item[1]))
    if wrong := [expected for expected, id in enumerate(pieces.values()) if id != expected]:
        raise refusal(f"a token is missing or repeated near the id {wrong[0]}")
    if lacking := [byte for byte, char in CHAR_OF_BYTE.items() if char not in pieces]:
        raise refusal(f"it has no token for the byte {min(lacking)}")
    return pieces
