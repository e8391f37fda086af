import dataclasses
import json
import shutil

import pytest

from baton.errors import SetupError
from baton.loading.identity import differences, identify
from baton.loading.source import resolve
from baton.options import ModelOptions


def source_of(folder):
    return resolve(ModelOptions(model=str(folder)), weights=False)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, sort_keys=True))


@pytest.fixture
def copy(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "copy")


@pytest.fixture
def differing(llama_folder, copy):
    ours = identify(source_of(llama_folder))
    return lambda: [line.split()[0] for line in differences(identify(source_of(copy)), ours)]


def test_a_copy_that_was_saved_again_with_another_context_and_template_is_the_same(copy, differing):
    edit(copy / "config.json", lambda c: c.update(max_position_embeddings=64, dtype="float16"))
    edit(copy / "tokenizer.json", lambda t: t["model"].update(ignore_merges=True))
    (copy / "chat_template.jinja").write_text("other")
    assert differing() == []


def test_a_quantized_copy_is_the_same(llama_folder):
    source = source_of(llama_folder)
    config = source.config | {"quantization_config": {"quant_method": "fp8"}}
    quantized = dataclasses.replace(source, config=config, text_config=config)
    assert identify(quantized) == identify(source)


def test_another_size_of_the_family_differs(copy, differing):
    edit(copy / "config.json", lambda config: config.update(num_hidden_layers=3))
    assert differing() == ["num_hidden_layers"]


def test_a_tokenizer_with_two_ids_swapped_differs(copy, differing):
    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit(copy / "tokenizer.json", swap)
    assert differing() == ["tokenizer"]


def test_a_renamed_special_token_differs(copy, differing):
    edit(copy / "tokenizer.json", lambda t: t["added_tokens"][0].update(content="<other>"))
    assert differing() == ["tokenizer"]


def test_the_same_vocabulary_in_the_older_files_is_the_same(llama_folder, copy):
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    added = {token["id"]: {"content": token["content"]} for token in tokenizer["added_tokens"]}
    (copy / "tokenizer.json").unlink()
    (copy / "vocab.json").write_text(json.dumps(tokenizer["model"]["vocab"]))
    edit(copy / "tokenizer_config.json", lambda config: config.update(added_tokens_decoder=added))
    assert identify(source_of(copy)) == identify(source_of(llama_folder))


def test_a_worker_needs_no_tokenizer_files(copy, differing):
    (copy / "tokenizer.json").unlink()
    assert differing() == []


def test_a_broken_vocabulary_gets_one_line(copy):
    edit(copy / "tokenizer.json", lambda tokenizer: tokenizer["model"].update(vocab=3))
    with pytest.raises(SetupError, match="Cannot read the tokenizer"):
        identify(source_of(copy))
