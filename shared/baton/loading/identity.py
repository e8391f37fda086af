"""What makes two checkpoints the same model: its architecture, its sizes and its vocabulary.

The weights' values and their storage are left out, so a fine-tune, a new revision and a quantized
copy all count as the same model. Routers and workers of neighbouring releases compare these
fields, so a field's name and meaning must never change. New fields may be added.
"""

import msgspec
import xxhash

from baton.errors import SetupError
from baton.loading.source import ModelSource
from baton.loading.vocabulary import read_tiktoken

Identity = dict[str, str]

_SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "moe_intermediate_size",
    "num_experts",
    "num_local_experts",
)


class _Token(msgspec.Struct):
    content: str
    id: int = 0


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}  # Unigram lists its tokens in order


class _Tokenizer(msgspec.Struct):
    model: _Model = msgspec.field(default_factory=_Model)
    added_tokens: list[_Token] = []


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, _Token] = {}


def identify(source: ModelSource) -> Identity:
    config = source.text_config
    identity = {"architecture": source.architecture, "vocab_size": str(source.vocab_size)}
    identity |= {name: str(config[name]) for name in _SIZES if config.get(name)}
    if vocabulary := _vocabulary(source):
        listed = msgspec.msgpack.encode(sorted(vocabulary.items()))
        identity["tokenizer"] = xxhash.xxh3_64_hexdigest(listed)
    elif (sentencepiece := source.folder / "tokenizer.model").is_file():
        identity["tokenizer.model"] = xxhash.xxh3_64_hexdigest(sentencepiece.read_bytes())
    return identity


def differences(theirs: Identity, ours: Identity) -> list[str]:
    """A phrase for each field that both have and that differs."""
    return [
        f"{name} is {value}, not {ours[name]}"
        for name, value in theirs.items()
        if ours.get(name, value) != value
    ]


def _vocabulary(source: ModelSource) -> dict[int, str]:
    """Each id's token. Not the files' bytes, which change whenever a tokenizer is saved again."""
    if tiktoken := read_tiktoken(source.folder):
        controls = {id: token.content for id, token in tiktoken.controls.items()}
        return dict(enumerate(tiktoken.pieces)) | controls

    def read(name: str) -> bytes:
        path = source.folder / name
        return path.read_bytes() if path.is_file() else b"{}"

    try:
        tokenizer = msgspec.json.decode(read("tokenizer.json"), type=_Tokenizer)
        config = msgspec.json.decode(read("tokenizer_config.json"), type=_TokenizerConfig)
        vocab = tokenizer.model.vocab or msgspec.json.decode(
            read("vocab.json"), type=dict[str, int]
        )
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"Cannot read the tokenizer in {source.folder}: {error}.") from None
    if not vocab:
        return {}
    if isinstance(vocab, list):
        vocab = {token: id for id, (token, _) in enumerate(vocab)}
    tokens = {id: token for token, id in vocab.items()}
    tokens |= {token.id: token.content for token in tokenizer.added_tokens}
    return tokens | {id: token.content for id, token in config.added_tokens_decoder.items()}
