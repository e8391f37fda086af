"""Several models on a command line, as far as the settings that each one gets."""

import shlex

import pytest

from baton.errors import SetupError
from baton_launcher import cli
from baton_launcher.arguments.rewrite import rewrite
from baton_launcher.flags import flags_of

CONFIG = """\
max-model-len: 4096
models:
  - small=org/a
  - model: org/b
    served_model_name: [big, coder]
    max-model-len: 8K
    enforce-eager: true
    trust-remote-code: true
    default-chat-template-kwargs: {enable_thinking: false}
    gpu-memory-utilization: 0.6
    decode: 2
"""


class Started(Exception):
    pass


@pytest.fixture
def start(monkeypatch):
    """The models that a command line would start."""

    def stop(models, *_):
        raise Started(models)

    def start(line):
        with pytest.raises(Started) as raised:
            arguments = rewrite(shlex.split(line), flags_of(cli.app), {}).arguments
            cli.app(arguments, standalone_mode=False)
        return raised.value.args[0]

    monkeypatch.setattr(cli, "start_logging", lambda *_: None)
    monkeypatch.setattr(cli.local, "prepare", stop)
    monkeypatch.setattr("baton_router.main.run", stop)
    monkeypatch.setattr("baton_planner.main.run", stop)
    return start


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a", {"a": "a"}),
        ("a x=b --port 1", {"a": "a", "x=b": "x=b"}),
        ("--models a x=b", {"a": "a", "x": "b"}),
        ("a --models org/x=b --models y=b", {"a": "a", "org/x": "b", "y": "b"}),
        ("""--models '{"model": "a", "name": "x"}' b""", {"x": "a", "b": "b"}),
        ("""--models '[{"model": "a"}, "x=b"]'""", {"a": "a", "x": "b"}),
        ("--api-key k1 k2 --models a", {"a": "a"}),
    ],
)
def test_models_are_listed_after_the_command_or_in_a_flag(start, line, expected):
    assert {each.names[0]: each.model.model for each in start(f"router {line}")} == expected


def test_a_folder_may_have_an_equals_sign_in_its_name(start, tmp_path):
    (folder := tmp_path / "step=100").mkdir()
    assert start(f"router --models {folder}")[0].model.model == str(folder)


@pytest.mark.parametrize("saved", [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n")])
def test_an_entry_has_its_own_flags_over_the_commands(start, tmp_path, saved):
    (path := tmp_path / "fleet.yaml").write_bytes(saved.encode())
    small, big = start(f"serve --config {path} --api-key secret --max-num-seqs 9")
    assert (small.settings.names, big.settings.names) == (("small",), ("big", "coder"))
    assert [each.settings.model.max_model_len for each in (small, big)] == [4096, 8192]
    assert [each.engine.enforce_eager for each in (small, big)] == [False, True]
    assert [(each.fleet.decode, each.memory) for each in (small, big)] == [(1, None), (2, 0.6)]
    assert big.settings.api.default_chat_template_kwargs == {"enable_thinking": False}
    assert (big.settings.api.api_key, big.engine.max_num_seqs) == (("secret",), 9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve a a", "Several models are named a"),
        ("serve a b --served-model-name x", "Several models are named x"),
        ("serve a --enforce-eager b", "b: No flag takes it"),
        ("serve a b --ray=default", "--ray serves one model"),
        ("serve --models x=", 'entry 1 needs a "model"'),
        ("""serve --models '{"model": "a", "rank-shares": "2,1"}'""", "a: --rank-shares 2,1 needs"),
        ("serve --models []", "--models is empty"),
        ("serve --models '{model: a}'", "not valid JSON"),
        ("""serve --models a '{"decode": 2}'""", 'entry 2 needs a "model"'),
        ("""serve --models '{"model": "a", "decode": 0}'""", "a: --decode 0: Expected int >= 1"),
        ("""serve --models '{"model": "a", "api-key": "k"}'""", "--api-key is the same for all"),
        ("""serve --models '{"model": "a", "max-model-lenn": 9}'""", "there is --max-model-len"),
        ("""router --models '{"model": "a", "state-slots": 2}'""", "not of baton router"),
        ("planner --models a b", "the Deployment default/baton-prefill twice"),
        ("""planner --models '{"model": "a", "min-decode": 9}'""", "--min-decode is over"),
    ],
)
def test_a_bad_list_is_refused_with_the_reason(start, line, message):
    with pytest.raises(SetupError, match=message):
        start(line)


def test_the_planner_has_targets_and_deployments_for_each_model(start):
    other = '{"model": "b", "prefill-deployment": "bp", "decode-deployment": "bd", "ttft": 9}'
    a, b = start(f"planner --ttft 1 --max-decode 7 --models a '{other}'")
    assert (a.name, a.cluster.decode_deployment, a.policy.ttft) == ("a", "baton-decode", 1)
    assert (b.name, b.cluster.decode_deployment, b.policy.ttft) == ("b", "bd", 9)
    assert b.policy.max_decode == 7
