import pytest

# Imported before any Tokenizer is made, which would hide torch from it for the whole test run.
import transformers  # noqa: F401
from llguidance import LLMatcher, LLTokenizer

from baton_router.text.tokenizer import Tokenizer
from tests.support.checkpoints import END_OF_TURN, write_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return Tokenizer(tokenizer_folder)


@pytest.fixture(scope="session")
def vocabulary(tokenizer_folder):
    return LLTokenizer((tokenizer_folder / "tokenizer.json").read_text(), eos_token=END_OF_TURN)


@pytest.fixture
def accepts(tokenizer, vocabulary):
    def check(grammar, text):
        matcher = LLMatcher(vocabulary, grammar.lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    return check
