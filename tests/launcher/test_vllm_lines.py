"""Command lines of the kinds that Qwen's model cards and vLLM's recipes give."""

import json
import re
import shlex

import pytest

from baton.errors import SetupError
from baton_launcher.arguments import vllm_table
from baton_launcher.arguments.rewrite import rewrite
from baton_launcher.cli import app
from baton_launcher.flags import flags_of
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import ROOT, serve

COMMANDS = flags_of(app)
MANUAL = (ROOT / "docs/from-vllm.md").read_text()
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}


def read(line, command="serve", **environment):
    return rewrite([command, *shlex.split(line)], COMMANDS, environment)


def flags(line, **environment):
    """The flags that Baton runs with, for a line whose model is M."""
    _, *found, dashes, model = read(line, **environment).arguments
    assert (dashes, model) == ("--", "M")
    return " ".join(sorted(found))


def refusal(line, command="serve"):
    with pytest.raises(SetupError) as raised:
        read(line, command)
    return str(raised.value)


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("M --enable-reasoning --reasoning-parser deepseek_r1", "--reasoning-parser=deepseek_r1"),
        ("M --reasoning-parser nemotron_v3", "--reasoning-parser=qwen3"),
        (
            "M -tp 2 --enable-expert-parallel --language-model-only --trust-remote-code",
            "--language-model-only --tensor-parallel-size=2",
        ),
        ("M -dp 4 --async-scheduling", "--decode=4 --prefill=0"),
        ("M -dp 4 --prefill 2 --no-enable-expert-parallel", "--decode=4 --prefill=2"),
        ("M -dp 4 -tp 2 -ep --mm-encoder-tp-mode data", "--prefill=0 --tensor-parallel-size=8"),
        (
            "M --tokenizer-mode auto --gpu_memory_utilization=0.8 --no-enable-chunked-prefill",
            "--gpu-memory-utilization=0.8",
        ),
        ("M --dtype half --max-model-len auto -pp 1", "--dtype=float16"),
        ("M --max-model-len -1 --no-enable-sleep-mode", ""),
        (
            "M --enable-lora --lora-modules a=./a b=org/b --max-cpu-loras 4 --max-lora-rank 64",
            "--enable-lora --lora-modules=a=./a --lora-modules=b=org/b --max-lora-rank=64",
        ),
        (
            "M --tensor-parallel 4 --served-model a b",
            "--served-model-name=a --served-model-name=b --tensor-parallel-size=4",
        ),
        ("M -q gptq_marlin --load-format fastsafetensors --swap-space 16", ""),
        ("M -O3 -cc.mode=3 --compilation_config.cudagraph_mode PIECEWISE -O 2", ""),
        ("M --cudagraph-capture-sizes 1 2 4 --moe-backend flashinfer_trtllm", ""),
        ("""M --limit-mm-per-prompt '{"image": 4, "video": 0}'""", "--max-images=4"),
        ("""M --limit-mm-per-prompt '{"image": {"count": 4, "width": 512}}'""", "--max-images=4"),
        ("M --limit-mm-per-prompt image=4,video=0", "--max-images=4"),
        ("M --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0", "--language-model-only"),
        ("M --limit-mm-per-prompt.video 0 --media-io-kwargs '{}'", ""),
        ("""M --mm-processor-kwargs '{"videos_kwargs": {"size": {}}}'""", ""),
        (
            """M --allowed-origins '["*", "http://a"]'""",
            "--allowed-origins=* --allowed-origins=http://a",
        ),
        (
            "M --tool-call-parser granite4 --log-level DEBUG",
            "--log-level=debug --tool-call-parser=hermes",
        ),
        ("M --max-num-queued-reqs 9", "--max-queued-requests=9"),
        (
            "--port 1 --model M --served-model-name a b",
            "--port=1 --served-model-name=a --served-model-name=b",
        ),
        ("--block-size 16 --trust-remote-code M --port 1", "--port=1"),
        ("--trust-remote-code -dp 2 M", "--decode=2 --prefill=0"),
        ("--enforce-eager -- M", "--enforce-eager"),
    ],
)
def test_a_line_runs_as_it_was_meant(line, meaning):
    assert flags(line) == meaning


def test_the_older_rope_flags_join_the_overrides():
    line = f"""M --rope-scaling '{json.dumps(YARN)}' --hf-overrides '{{"a": 1}}' --rope-theta 1e6"""
    overrides = json.loads(flags(line).removeprefix("--hf-overrides="))
    assert overrides == {"a": 1, "rope_scaling": YARN, "rope_theta": 1e6}


def test_one_message_covers_every_flag():
    lines = refusal(
        """M --enable-sleep-mode --default-mm-loras a b --speculative-model small """
        "-pp 2 --dtype int4 --max-num-seqs 0 --frobnicate 3 --trust-remote-code -dp 2 --port 1 "
        """--mm-processor-kwargs '{"max_pixels": 1}' --logprobs-mode processed_logprobs"""
    ).splitlines()
    split = lines.index("These can stay:")
    assert {line.split()[0].rstrip(":") for line in lines[1:split]} == {
        *("--enable-sleep-mode", "--default-mm-loras", "--speculative-model", "-pp", "--dtype"),
        *("--max-num-seqs", "--frobnicate", "--mm-processor-kwargs", "--logprobs-mode"),
    }
    assert [line.split()[0] for line in lines[split + 1 :]] == ["--trust-remote-code", "-dp"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --enable-sleep-mode", "--enable-sleep-mode: A worker keeps its weights"),
        ("M --enable-magic", "--enable-magic: Baton has no such flag."),
        ("M --max-modle-len 1", "but there is --max-model-len."),
        ("M --max-num 1", "there is --max-num-batched-tokens and --max-num-seqs"),
        ("M --tool-call-parser mistral", "which are auto, "),
        ("M --http-port 1", "a flag of baton prefill, baton decode, and not of baton serve."),
        ("M -dp 2 --decode 3", "-dp: It is --decode here"),
        ("M -dp many", "-dp: Expected int >= 1."),
        ("M --no-download-dir x", "--no-download-dir: "),
        ("M --limit-mm-per-prompt 4", "--limit-mm-per-prompt: Expected a JSON object"),
        ("M --ssl-keyfile k.pem", "a proxy or an ingress"),
        ("M --model N", "No flag takes it."),
        ("M --config", "--config: It needs a value."),
    ],
)
def test_a_refusal_says_what_to_do_and_does_not_mislead(line, message):
    assert message in refusal(line)


def test_a_translation_is_refused_where_the_command_lacks_its_flags():
    assert "-dp is --decode 2 --prefill 0. --decode: It is a flag of" in refusal(
        "M -dp 2", "decode"
    )


def test_a_command_without_a_model_knows_nothing_of_vllm():
    assert "no such flag" in refusal("--trust-remote-code", "status")
    arguments = read("URL --model m --compare a b", "loadtest").arguments
    assert arguments == ["loadtest", "--model=m", "--compare=a", "--compare=b", "--", "URL"]


def test_help_wins_over_mistakes():
    assert read("--enable-lora --help=all").arguments == ["serve", "--help"]


def test_vllms_key_guards_the_server_unless_baton_has_its_own():
    assert flags("M", VLLM_API_KEY="old") == "--api-key=old"
    assert flags("M --api-key new", VLLM_API_KEY="old") == "--api-key=new"
    assert flags("M", VLLM_API_KEY="old", BATON_API_KEY="new") == ""
    assert read("M", "decode", VLLM_API_KEY="old").arguments == ["decode", "--", "M"]


def test_the_hubs_settings_become_variables_and_no_secret_is_shown():
    line = read("M --hf-token hf_secret --download-dir /data", VLLM_API_KEY="a_secret")
    assert line.environment == {"HF_TOKEN": "hf_secret", "HF_HUB_CACHE": "/data"}
    assert len(line.notes) == 3 and "secret" not in " ".join(line.notes)
    assert "secret" not in refusal("M --hf-token hf_secret --api-key a_secret --apikey b_secret")


CONFIG = """\
# A comment
model: M
max_model_len: 8K
served-model-name:
  - 3.10
  - é
api-key: 0123
no-enable-prefix-caching: true
enforce-eager: no
enable-sleep-mode: false
async-scheduling: true
revision:
default-chat-template-kwargs:
  enable_thinking: false
hf-overrides: {rope_theta: 1e7}
override-generation-config: '{"top_k": 20}'
"""
CONFIGURED = (
    '--api-key=0123 --default-chat-template-kwargs={"enable_thinking": false} '
    '--hf-overrides={"rope_theta": 10000000.0} --max-model-len=8K '
    '--no-enable-prefix-caching --no-enforce-eager --override-generation-config={"top_k": 20} '
    "--served-model-name=3.10 --served-model-name=é"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_gives_flags_with_their_values_as_written(tmp_path, encoding, newline):
    (file := tmp_path / "a.yaml").write_text(CONFIG, encoding, newline=newline)
    assert flags(f"--config {file}") == CONFIGURED


def test_the_command_line_replaces_a_files_flags_and_a_later_file_an_earliers(tmp_path):
    (first := tmp_path / "a.yaml").write_text("model: N\nport: 1\nhost: a\napi-key: [a, b]")
    (second := tmp_path / "b.yaml").write_text("port: 2\nhost: b")
    (empty := tmp_path / "c.yaml").write_text("# nothing\n")
    line = f"M --host c --config={first} --config {second} --config {empty} --api_key c"
    assert flags(line) == "--api-key=c --host=c --port=2"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\n\thost: a", "line 2: "),
        (b"--port 1", "it needs a line of the form"),
        (b"port: 1\n---\nport: 2", "line 2: expected a single document"),
        (b"host: \xe9", "is not text in UTF-8"),
        (b"hf-overrides: &a {b: *a}", "Cannot read --config"),
        (b"hf-overrides: {a: !!python/name:os.getcwd ''}", "could not determine a constructor"),
        (b"port: [1, 2]", "--port: It takes one value"),
        (b"config: other.yaml", "names another"),
        (b"enable-sleep-mode: true\nport: high", "--port high: Expected int."),
        (None, "No such file"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    assert message in refusal(f"M --config {tmp_path}/a.yaml")


def test_no_row_of_the_tables_hides_behind_a_flag_that_baton_has():
    """When Baton gains one of vLLM's flags, its row must go."""
    tables = vllm_table.IGNORED, vllm_table.REFUSED
    for name in {name for own in COMMANDS.values() if "--revision" in own for name in own}:
        assert not any(vllm_table.look_up(table, name) for table in tables), name
        assert name not in vllm_table.TRANSLATED


def test_the_advice_names_only_flags_that_exist():
    advice = " ".join([*vllm_table.IGNORED.values(), *vllm_table.REFUSED.values()])
    same = MANUAL.partition("same name and meaning")[2].partition("###")[0]
    own = {name for each in COMMANDS.values() for name in each}
    assert set(re.findall(r"`(--[a-z-]+)", advice + same)) <= own


def test_the_manual_has_the_tables_and_the_message_of_the_code():
    assert vllm_table.with_tables(MANUAL) == MANUAL, vllm_table.__doc__
    line, message = re.search(
        r"\$ baton serve (.*?)\nbaton: (.*?)\n```", MANUAL, re.DOTALL
    ).groups()
    assert refusal(line) == message


def test_a_vllm_line_with_a_config_file_serves_with_yarn_and_its_defaults(llama_folder, tmp_path):
    """The reference reads a copy of the model with YaRN written into its config."""
    for file in llama_folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = YARN
    (tmp_path / "config.json").write_text(json.dumps(config))
    (file := tmp_path / "vllm.yaml").write_text("override-generation-config: {max_new_tokens: 3}")
    line = f"--config {file} -dp 1 --dtype float --trust_remote_code --max-model-len 1k"
    with serve(llama_folder, *line.split(), "--rope-scaling", json.dumps(YARN)) as server:
        reply = server.complete(random_prompt(70))
        assert "--trust_remote_code is ignored. Baton runs no code" in server.process.output
        assert re.search("Sampling defaults .* max_tokens 3", server.process.output)
    assert len(reply.tokens) == 3
    assert_matches(tmp_path, reply.prompt, reply.tokens, reply.logprobs)
