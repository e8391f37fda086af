import re
import subprocess
import sys
from typing import Annotated

import pytest
import typer

from baton.errors import SetupError
from baton.options import EngineOptions, ModelOptions
from baton_launcher import cli
from baton_launcher.arguments.rewrite import rewrite
from baton_launcher.flags import flags_of, with_flags
from baton_router.api.options import ApiOptions
from baton_router.options import RouterOptions


def parse(line):
    app, parsed = typer.Typer(), []
    app.callback()(lambda: None)

    @app.command()
    @with_flags
    def run(
        model: ModelOptions,
        engine: EngineOptions,
        api: ApiOptions,
        router: Annotated[RouterOptions, "workers"],
    ):
        parsed.extend([model, engine, api, router])

    app(rewrite(["run", *line.split()], flags_of(app), {}).arguments, standalone_mode=False)
    return parsed


def test_a_flag_that_is_not_given_keeps_the_structs_default():
    assert parse("m") == [ModelOptions(model="m"), EngineOptions(), ApiOptions(), RouterOptions()]


def test_flags_become_typed_fields():
    model, engine, _, router = parse(
        "m --revision 123 --gpu-memory-utilization 0.5 --no-enable-prefix-caching "
        "--local-prefill-tokens 0 --port=0 --dtype bfloat16"
    )
    assert model.revision == "123"
    assert engine == EngineOptions(
        gpu_memory_utilization=0.5, enable_prefix_caching=False, dtype="bfloat16"
    )
    assert router == RouterOptions(local_prefill_tokens=0, port=0)


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name a b c --port 1",
        "m --served-model-name a --served-model-name b c",
        "--served-model-name a --served-model-name b --served-model-name c m",
    ],
)
def test_a_list_is_given_by_repeating_the_flag_or_as_in_vllm(line):
    model, _, api, _ = parse(line)
    assert (model.model, api.served_model_name) == ("m", ("a", "b", "c"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-num-seqs 0", "--max-num-seqs 0: Expected int >= 1."),
        ("--state-slots many", "--state-slots many: Expected int."),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization 90: Expected float <= 1.0."),
        ("--max-model-len 8kb", "--max-model-len 8kb: Expected int."),
        ("--hf-overrides [1]", "--hf-overrides [1]: Expected a JSON object"),
        ("--hf-overrides {a:1}", "--hf-overrides {a:1}: Expected a JSON object"),
        ("--port", "--port: It needs a value."),
        ("--served-model-name --port 1", "--served-model-name: It needs a value."),
        ("--port.a 1", "--port has no parts."),
        ("--no-port 1", "--no-port: "),
        ("--enforce-eager=maybe", "--enforce-eager: It is a switch"),
        ("--enforce-eager True", "True: No flag takes it."),
        ("--dtype int4", "--dtype int4: Not one of the choices"),
        ("--tensor-parallel-size 0", "--tensor-parallel-size 0: Expected int >= 1."),
    ],
)
def test_a_bad_value_is_refused_by_the_name_of_its_flag(flag, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        parse(f"m {flag}")


@pytest.mark.parametrize(
    ("text", "number"), [("8k", 8000), ("8K", 8192), ("25.6k", 25600), ("1M", 2**20), ("77", 77)]
)
def test_an_integer_may_have_a_suffix(text, number):
    assert parse(f"m --max-model-len {text}")[0].max_model_len == number


@pytest.mark.parametrize("key", ["-abc", "--abc_def", "-1", "a=b.c", "-O3x"])
def test_a_value_may_look_like_a_flag(key):
    assert parse(f"m --api-key {key} --admin-key={key}")[2] == ApiOptions(
        api_key=(key,), admin_key=key
    )


def test_json_is_given_whole_or_by_key():
    line = 'm --hf-overrides {"a":{"b":1}} --hf_overrides.a.c_d=0.5 --hf-overrides.e yarn'
    model = parse(f"{line} --hf-overrides.f False --hf-overrides.g+ x,y")[0]
    assert model.hf_overrides == {
        "a": {"b": 1, "c_d": 0.5},
        "e": "yarn",
        "f": False,
        "g": ["x", "y"],
    }


def test_only_secrets_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "one two")
    monkeypatch.setenv("BATON_FLEET_TOKEN", "secret")
    monkeypatch.setenv("BATON_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("BATON_REDIS_PORT", "tcp://127.0.0.1:6379")
    *_, api, router = parse("m")
    assert api.api_key == ("one", "two")
    assert router == RouterOptions(fleet_token="secret")


def test_the_command_starts_without_torch_or_transformers():
    check = "import sys, baton_launcher.cli; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_the_manual_names_only_flags_that_exist(pytestconfig):
    commands = typer.main.get_command(cli.app).commands.values()
    flags = {name for c in commands for p in c.params for name in p.opts + p.secondary_opts}
    manual = (pytestconfig.rootpath / "docs/cli.md").read_text()
    assert (
        set(re.findall(r"--[a-z][a-z-]+", manual.replace("_", "-")))
        - {"--help", "--version", "--config"}
        <= flags
    )
