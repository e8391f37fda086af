"""Kimi's tiktoken.model gives the ids that the `tiktoken` package does, wherever it is read."""

import json
import random
import shutil
import sys
import unicodedata

import pytest
import tiktoken

# Imported before any Tokenizer is made, which would hide torch from it for the whole test run.
import transformers  # noqa: F401

from baton.engine.grammar import Grammars
from baton.errors import SetupError
from baton.loading.identity import identify
from baton.loading.source import resolve
from baton.loading.vocabulary import read_tiktoken
from baton.options import ModelOptions
from baton_router.text.tokenizer import Tokenizer
from tests.loading.test_source import from_hub
from tests.support.checkpoints import VOCAB_SIZE, write_tokenizer
from tests.support.hub import hub
from tests.support.kimi_tokenizer import (
    CONTROLS,
    FIRST_CONTROL,
    TEXTS,
    UNMERGED,
    ranks,
    write_kimi_tokenizer,
)

# Spelled out as the model has it, so that a slip in Baton's own shows.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NAMES = {id: f"<|reserved_token_{id}|>" for id in range(FIRST_CONTROL, VOCAB_SIZE)}
NAMES |= {id: text for text, id in CONTROLS.items()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    write_kimi_tokenizer(folder)
    config = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "max_position_embeddings": 64}
    config["eos_token_id"] = CONTROLS["<|im_end|>"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published, tmp_path / "copy")


@pytest.fixture(scope="module")
def tokenizer(published):
    return Tokenizer(published)


def reference(tokens):
    special = {text: id - FIRST_CONTROL + len(tokens) for id, text in NAMES.items()}
    return tiktoken.Encoding("k", pat_str=PATTERN, mergeable_ranks=tokens, special_tokens=special)


def source_of(folder):
    return resolve(ModelOptions(model=str(folder)), weights=False)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_any_text_has_the_ids_that_tiktoken_gives(tokenizer):
    expected, rng, whole = reference(ranks()), random.Random(0), "".join(TEXTS)

    def part():
        at = rng.randrange(len(whole))
        return whole[at : at + rng.randrange(1, 9)]

    texts = [
        *TEXTS,
        whole,
        f"{UNMERGED}{UNMERGED}s",
        f"a <|im_end|> b[EOS]\n{NAMES[VOCAB_SIZE - 3]}<|im_",
        "",
    ]
    for text in texts + ["".join(part() for _ in range(8)) for _ in range(1000)]:
        ids = expected.encode(text, allowed_special="all")
        assert tokenizer.encode(text, add_special=True) == ids, text
        assert tokenizer.decode(ids) == b"".join(map(tokenizer.spell, ids)).decode() == text


@pytest.mark.thorough
def test_every_character_is_split_off_as_tiktoken_does_it(folder, monkeypatch):
    """The two libraries have different engines for patterns, each with its tables of Unicode."""
    tokens = [bytes([n]) for n in range(256)]
    neighbours = [text.encode() for text in "aA1! 中"]
    for byte in tokens[:]:
        tokens += [run for each in neighbours for run in (each[-1:] + byte, byte + each[:1])]
    tokens = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    monkeypatch.setattr("tests.support.kimi_tokenizer.ranks", lambda: tokens)
    monkeypatch.setattr("tests.support.kimi_tokenizer.CONTROLS", {})
    write_kimi_tokenizer(folder)
    tokenizer, expected = Tokenizer(folder), reference(tokens)
    chars = [chr(n) for n in range(sys.maxunicode + 1)]
    chars = [char for char in chars if unicodedata.category(char) not in ("Cs", "Co", "Cn")]
    for at in range(0, len(chars), 100):
        text = "".join(f"a{c}A{c}a1{c}!{c}  {c}中{c}a'{c}\n" for c in chars[at : at + 100])
        assert tokenizer.encode(text) == expected.encode(text), chars[at]


def test_all_reserved_ids_decode_and_only_the_markup_of_calls_is_not_special(tokenizer):
    for id, text in NAMES.items():
        assert tokenizer.decode([id]) == tokenizer.spell(id).decode() == text
        assert (id in tokenizer.special_ids) == ("tool_call" not in text)


def test_a_workers_grammar_has_the_routers_ids_and_ends_with_either_end_token(published, tokenizer):
    source = source_of(published)
    assert source.eos_tokens == (CONTROLS["<|im_end|>"], CONTROLS["[EOS]"])
    matcher = Grammars(source).compile(f"start: {json.dumps(TEXTS[0])} <[{VOCAB_SIZE - 3}]>")
    for token in [*tokenizer.encode(TEXTS[0]), VOCAB_SIZE - 3]:
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
    assert allowed == sorted(source.eos_tokens)


def test_the_identity_is_that_of_the_tokens_and_not_of_the_files(published, folder):
    ours = identify(source_of(published))
    edit(folder / "tokenizer_config.json", "<|im_middle|>", "<|other|>")
    assert identify(source_of(folder))["tokenizer"] != ours["tokenizer"]
    (folder / "tokenizer.json").write_text(read_tiktoken(published).tokenizer_json())
    for name in "tiktoken.model", "tokenizer_config.json":
        (folder / name).unlink()
    assert identify(source_of(folder)) == ours


def test_a_tokenizer_json_beside_it_counts_only_for_another_class(folder, tokenizer):
    write_tokenizer(folder)
    assert Tokenizer(folder).encode(TEXTS[0]) != tokenizer.encode(TEXTS[0])
    write_kimi_tokenizer(folder)
    assert Tokenizer(folder).encode(TEXTS[0]) == tokenizer.encode(TEXTS[0])


def test_a_file_that_an_editor_saved_reads_the_same(published, folder):
    lines = (folder / "tiktoken.model").read_text().splitlines()
    text = "\ufeff" + " \r\n".join(reversed(lines)) + "\r\n\r\n"
    (folder / "tiktoken.model").write_bytes(text.encode())
    assert read_tiktoken(folder).tokenizer_json() == read_tiktoken(published).tokenizer_json()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tiktoken.model", "AA== 0", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tiktoken.model", "AQ== 1", "AQ==", "line 2 is not a token"),
        ("tiktoken.model", "AQ== 1", "A?Q== 1", "line 2 is not a token"),
        ("tiktoken.model", "AQ== 1\n", "", "missing or repeated near the id 1"),
        ("tiktoken.model", "AQ== 1", "AQEB 1", "no token for the byte 1"),
        ("tokenizer_config.json", '"2047"', '"2048"', "names the id 2048"),
        ("tokenizer_config.json", "<|im_middle|>", "[BOS]", "the text of another"),
        ("tokenizer_config.json", "<|im_middle|>", "a", "the text of another"),
        ("tokenizer_config.json", ': "TikTokenTokenizer"', ': "Other"', "only for Kimi's"),
        ("tokenizer_config.json", '"content"', '"text"', "Cannot read .*content"),
    ],
)
def test_a_bad_file_stops_the_start_and_says_why(folder, name, old, new, message):
    edit(folder / name, old, new)
    with pytest.raises(SetupError, match=message):
        source_of(folder)


@pytest.mark.parametrize("lines", [0, 1000, FIRST_CONTROL - 1])
def test_a_file_that_is_cut_short_is_refused(folder, lines):
    path = folder / "tiktoken.model"
    path.write_text("\n".join(path.read_text().splitlines()[:lines]))
    with pytest.raises(SetupError, match=r"download \w+ again"):
        source_of(folder)


@pytest.mark.thorough
def test_it_is_downloaded_without_its_code(published, tmp_path):
    with hub(published, tmp_path / "cache") as server:
        from_hub(server.env, weights=False)
    assert "tiktoken.model" in server.downloaded
    assert "tokenization_kimi.py" not in server.downloaded
