import pytest

# Imported before any Tokenizer is made, which would hide torch from it for the whole test run.
import transformers  # noqa: F401

from baton_router.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return Tokenizer(tokenizer_folder)
