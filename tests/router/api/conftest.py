import json

import pytest

# Imported before any Tokenizer is made, which would hide torch from it for the whole test run.
import transformers  # noqa: F401

from tests.router.api.scripted_api import scripted_api
from tests.router.text import templates
from tests.support.checkpoints import END_OF_TEXT, VOCAB_SIZE, write_tokenizer
from tests.support.servers import wait_until


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model without weights, which is all that a router reads."""
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(folder, chat_template=templates.XML)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 2**20,
        "eos_token_id": END_OF_TEXT,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    return folder


@pytest.fixture(scope="session")
def shared_api(folder):
    with scripted_api(folder) as api:
        yield api


@pytest.fixture
def api(shared_api):
    backend = shared_api.backend
    backend.reset()
    yield shared_api
    wait_until(lambda: all(reply.closed for reply in backend.replies), what="replies to be closed")
