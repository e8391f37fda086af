"""Third-party clients, unchanged, against a real server. `make test-clients` runs this file."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.clients.installs import programs
from tests.router.text import templates
from tests.support.checkpoints import SMOLLM2
from tests.support.servers import serve

HERE = Path(__file__).parent
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false", "DO_NOT_TRACK": "1"}


def run(client, program, *arguments, cwd, env=None):
    command = [programs(client) / program, *map(str, arguments)]
    subprocess.run(command, cwd=cwd, env=os.environ | QUIET | (env or {}), check=True)


@pytest.fixture(scope="module")
def smollm2():
    with serve(SMOLLM2, "--prefill", 1) as server:
        yield server
        server.assert_clean()


def test_langchain_chats_streams_calls_tools_and_gets_structured_output(smollm2, tmp_path):
    run("langchain", "python", HERE / "with_langchain.py", smollm2.url, SMOLLM2, cwd=tmp_path)


def test_lm_eval_scores_the_same_as_with_its_hf_backend(smollm2, tmp_path):
    def evaluate(backend, settings):
        flags = ["--model", backend, "--model_args", settings, "--batch_size", 4, "--device", "cpu"]
        flags += ["--tasks", "choose,complete", "--include_path", HERE / "tasks", "--log_samples"]
        output = tmp_path / backend
        env = {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_DATASETS_OFFLINE": "1"}
        run("lm_eval", "lm_eval", *flags, "--output_path", output, cwd=HERE / "tasks", env=env)
        answers = {}
        for task in "choose", "complete":
            lines = next(output.rglob(f"samples_{task}_*")).read_text().splitlines()
            answers[task] = [json.loads(line)["filtered_resps"] for line in lines]
        return json.loads(next(output.rglob("results_*")).read_text())["results"], answers

    scores, answers = evaluate(
        "local-completions", f"base_url={smollm2.url}/v1/completions,model={SMOLLM2}"
    )
    expected_scores, expected = evaluate("hf", f"pretrained={SMOLLM2},dtype=float32")
    assert scores == expected_scores
    assert 0 < scores["choose"]["acc,none"] < 1
    assert answers["complete"] == expected["complete"]
    for ours, theirs in zip(answers["choose"], expected["choose"], strict=True):
        assert [float(c[0]) for c in ours] == pytest.approx([float(c[0]) for c in theirs], abs=1e-3)
        assert [c[1] for c in ours] == [c[1] for c in theirs]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_benchmark(smollm2, tmp_path, route):
    flags = ["--backend", f"kind=openai_http,target={smollm2.url},request_format={route}"]
    flags += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"]
    flags += ["--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"]
    flags += ["--output", "kind=json,path=report.json", "--disable-console-interactive"]
    run("guidellm", "guidellm", "run", *flags, cwd=tmp_path)
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (6, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 8


def test_schemathesis_finds_no_server_error(qwen_folder, tmp_path):
    flags = ["--chat-template", templates.XML, "--max-model-len", 512, "--max-choices", 4]
    with serve(qwen_folder, *flags) as server:
        checks = ["--checks", "not_a_server_error", "--max-examples", 100, "--seed", 1]
        # Draining the only worker would rightly turn every later answer into a 503.
        checks += ["--exclude-path-regex", "drain", "--request-timeout", 60, "--warnings", "off"]
        checks += ["--suppress-health-check", "all", "--phases", "coverage,fuzzing"]
        env = {"SCHEMATHESIS_HOOKS": str(HERE / "fuzz_hooks.py")}
        url = f"{server.url}/openapi.json"
        run("schemathesis", "schemathesis", "run", url, *checks, cwd=tmp_path, env=env)
        assert server.total("prefilled_tokens") > 0
        server.assert_clean()
