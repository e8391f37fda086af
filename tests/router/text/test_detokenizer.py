import json

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from baton_router.text.detokenizer import Detokenizer
from baton_router.text.stops import Stops
from baton_router.text.tokenizer import Tokenizer

seeded = settings(max_examples=300, derandomize=True, deadline=None)


def stream(detokenizer, tokens):
    return [*map(detokenizer.feed, tokens), detokenizer.end()]


def test_characters_that_span_tokens_come_whole(tokenizer):
    text = "naïve 日本語 مرحبا नमस्ते 👩‍👩‍👧 \ufffd"
    parts = stream(Detokenizer(tokenizer), tokenizer.encode(text))
    assert "".join(parts) == text
    assert "語" in parts


@seeded
@given(tokens=st.lists(st.integers(0, 300), max_size=30))
def test_any_tokens_stream_to_the_text_that_they_decode_to(tokenizer, tokens):
    assert "".join(stream(Detokenizer(tokenizer), tokens)) == tokenizer.decode(tokens)


@seeded
@given(
    text=st.text("ab é", max_size=20),
    stops=st.lists(st.text("ab é", min_size=1, max_size=4), min_size=1, max_size=3),
    keep=st.booleans(),
)
def test_text_ends_at_the_first_stop_string_whatever_the_tokens(tokenizer, text, stops, keep):
    expected = text
    for end in range(len(text) + 1):
        if hits := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(hits)]
            break
    by_character = [token for char in text for token in tokenizer.encode(char)]
    for tokens in tokenizer.encode(text), by_character:
        cutter = Stops(stops, keep)
        parts = [*map(cutter.feed, stream(Detokenizer(tokenizer), tokens)), cutter.feed("", True)]
        assert "".join(parts) == expected


def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_joins_its_bytes(tmp_path):
    pieces = ["<unk>", "▁Hello", "▁w", "orld", "<0xC3>", "<0xA9>"]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    padding_row = 6
    parts = stream(Detokenizer(Tokenizer(tmp_path)), [1, 2, 3, padding_row, 4, 5])
    assert parts == [" Hello", " w", "orld", "", "", "é", ""]
