import json
import os
import shutil
import subprocess
import sys

import pytest

from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import ModelOptions
from tests.support.checkpoints import END_OF_TEXT, END_OF_TURN, build_llama
from tests.support.hub import COMMIT, MODEL, hub


def source(folder, weights=True, **options):
    return resolve(ModelOptions(model=str(folder), **options), weights=weights)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def folder(qwen_text_folder, tmp_path):
    return shutil.copytree(qwen_text_folder, tmp_path / "model")


def test_a_multimodal_config_is_read_through_its_text_part(qwen_folder):
    found = source(qwen_folder)
    assert found.architecture == "Qwen3_5ForConditionalGeneration"
    assert (found.vocab_size, found.max_model_len) == (2048, 16384)
    assert found.text_config["linear_num_value_heads"] == 4
    assert [file.name for file in found.weight_files] == ["model.safetensors"]


def test_a_reply_ends_at_the_tokenizers_end_token_though_no_config_names_it(qwen_folder):
    assert source(qwen_folder).eos_tokens == (END_OF_TEXT, END_OF_TURN)


def test_the_generation_config_gives_end_tokens_and_sampling_defaults(folder):
    path = folder / "generation_config.json"
    edit(path, eos_token_id=[7, 8], temperature=0.6, top_k=20, top_p=None, max_new_tokens=99)
    found = source(folder)
    assert found.eos_tokens == (7, 8, END_OF_TEXT, END_OF_TURN)
    assert found.sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 99}
    edit(path, do_sample=False)
    assert source(folder).sampling_defaults["temperature"] == 0


def test_the_revision_follows_the_weights_and_not_their_place_or_shards(llama_folder, tmp_path):
    revision = source(llama_folder).revision
    assert source(llama_folder, weights=False).revision == revision
    assert source(build_llama(tmp_path / "sharded", sharded=True)).revision == revision
    assert source(build_llama(tmp_path / "other", seed=1)).revision != revision
    assert source(build_llama(tmp_path / "eps", rms_norm_eps=1e-3)).revision != revision
    assert source(llama_folder, load_format="dummy").revision != revision


def test_dummy_weights_and_routers_need_no_weight_files(folder):
    for file in folder.glob("*.safetensors"):
        file.unlink()
    assert source(folder, load_format="dummy").weight_files == ()
    assert source(folder, weights=False).weight_files == ()
    with pytest.raises(SetupError, match=r"has no model-00001.*--load-format dummy"):
        source(folder)


def test_a_download_that_was_cut_short_is_named(folder):
    shard = sorted(folder.glob("*.safetensors"))[1]
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(SetupError, match=f"{shard.name}.*cut short"):
        source(folder)


def test_a_git_lfs_pointer_is_not_taken_for_weights(folder):
    next(folder.glob("*.safetensors")).write_text("version 1\noid sha256:0\nsize 5\n")
    with pytest.raises(SetupError, match="not a safetensors file"):
        source(folder)


def test_what_is_no_checkpoint_gets_one_line(folder):
    with pytest.raises(SetupError, match="There is no folder"):
        source(folder / "missing")
    with pytest.raises(SetupError, match="is a file"):
        source(folder / "config.json")
    with pytest.raises(SetupError, match=r"has no config\.json"):
        source(folder.parent)
    (folder / "config.json").write_text("{")
    with pytest.raises(SetupError, match=r"Cannot read .*config\.json"):
        source(folder)


def test_the_length_may_be_lowered_but_not_raised(folder):
    assert source(folder, max_model_len=100).max_model_len == 100
    with pytest.raises(SetupError, match="--max-model-len 16385 is over the 16384"):
        source(folder, max_model_len=16385)


# The Hub's client reads its settings on import, so each of these calls is a process.
RESOLVE = """
import sys
from baton.errors import SetupError
from baton.loading.source import resolve
from baton.options import ModelOptions
try:
    options = ModelOptions(model=sys.argv[1], revision=sys.argv[2])
    found = resolve(options, weights=sys.argv[3] == "True")
    print(found.revision, len(found.weight_files))
except SetupError as error:
    print(error)
assert "torch" not in sys.modules
"""


def from_hub(env, model=MODEL, revision="main", weights=True):
    command = [sys.executable, "-c", RESOLVE, model, revision, str(weights)]
    (line,) = subprocess.check_output(command, env=os.environ | env, text=True).splitlines()
    return line


def test_a_model_downloads_once_and_then_needs_no_hub(folder, tmp_path):
    shards = sorted(file.name for file in folder.glob("*.safetensors"))
    (folder / "consolidated.safetensors").write_bytes(b"a second copy")
    with hub(folder, tmp_path / "cache") as server:
        assert from_hub(server.env, weights=False) == f"{COMMIT} 0"
        assert not [name for name in server.downloaded if name.endswith("safetensors")]
        for _ in range(2):
            assert from_hub(server.env) == f"{COMMIT} {len(shards)}"
        assert sorted(name for name in server.downloaded if name.endswith("safetensors")) == shards
    assert from_hub(server.env) == f"{COMMIT} {len(shards)}"
    assert from_hub(server.env | {"HF_HUB_OFFLINE": "1"}) == f"{COMMIT} {len(shards)}"
    assert "not in the download cache" in from_hub(server.env, "someone/else")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "has the architecture MambaForCausalLM"),
        ({"quantization_config": {"quant_method": "hqq"}}, "is quantized with hqq"),
    ],
)
def test_a_model_is_refused_by_name_before_its_weights_download(folder, tmp_path, fields, message):
    edit(folder / "config.json", **fields)
    with hub(folder, tmp_path / "cache") as server:
        assert message in from_hub(server.env)
    assert "config.json" in server.downloaded
    assert not [name for name in server.downloaded if name.endswith("safetensors")]


def test_a_misspelt_model_or_revision_gets_one_line(folder, tmp_path):
    with hub(folder, tmp_path / "cache") as server:
        assert "neither a folder nor a model on the Hub" in from_hub(server.env, "someone/modle")
        assert "has no revision v9: check --revision" in from_hub(server.env, revision="v9")
