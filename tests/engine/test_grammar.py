"""The masks are those that llguidance computes token by token, with none of its shortcuts."""

import json

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from baton.engine.grammar import Constraint, Grammars
from baton.loading.source import resolve
from baton.options import ModelOptions

TEXTS = ["the weather is fine there", "é" * 3 + " and\n another", "", "x" * 25]


@pytest.mark.parametrize("drafts", [0, 3])
def test_every_mask_of_a_bounded_string_is_exact(qwen_folder, drafts):
    source = resolve(ModelOptions(model=str(qwen_folder)), weights=False)
    grammars = Grammars(source)
    text = (qwen_folder / "tokenizer.json").read_text()
    unsliced = LLTokenizer(text, source.vocab_size, list(source.eos_tokens), slices=[])
    schema = {"type": "array", "items": {"type": "string", "maxLength": 25}}
    grammar = LLMatcher.grammar_from_json_schema(schema)
    tokens = unsliced.tokenize_str(json.dumps(TEXTS, ensure_ascii=False))

    expected, plain = [], LLMatcher(unsliced, grammar)
    for token in tokens:
        expected.append(np.frombuffer(plain.compute_bitmask(), np.int32, source.vocab_size // 32))
        assert plain.consume_token(token)
    constraint = Constraint(grammars.compile(grammar), None)
    for at in range(len(tokens) - drafts):
        masks = grammars.masks([(constraint, tokens[at : at + drafts])])
        np.testing.assert_array_equal(masks, expected[at : at + drafts + 1])
        constraint.advance([tokens[at]])
