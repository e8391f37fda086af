"""Real agents run a tool loop against a scripted model, set up as docs/agents.md says.

`make test-clients` runs this file in a network namespace that has only loopback. Each agent gets an
empty home folder, a cleared environment and a made-up key, so it can reach nothing but Baton.
"""

import json
import re
import shutil
import socket
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.clients.installs import programs
from tests.router.text.templates import LIKE_QWEN, QWEN, xml_call
from tests.support.checkpoints import build_qwen
from tests.support.servers import ROOT, Client, Process, start_worker

KEY = "made-up-key"
CONTEXT = 131072
# Enough steps for an agent to begin adding reminders of its own.
SECRETS = {f"{letter}.txt": f"secret-of-{letter}" for letter in "abcdefghijkl"}
FEW_TOKENS = 16


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-clients`"
    model, folder = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("script")
    template = QWEN.read_text() if QWEN.is_file() else LIKE_QWEN
    small = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    build_qwen(
        model, text_only=True, chat_template=template, max_position_embeddings=CONTEXT, **small
    )
    env = {"SCRIPT_FOLDER": str(folder), "MODEL_FOLDER": str(model)}
    with start_worker("decode", model, "--kv-cache-tokens", 2 * CONTEXT) as worker:
        command = [sys.executable, "-m", "tests.clients.scripted_baton", "router", model]
        command += ["--port", 8000, "--workers", worker.address]
        with Process([*command, "--served-model-name", "qwen", "--api-key", KEY], env) as router:
            client = Client("http://127.0.0.1:8000", {"authorization": f"Bearer {KEY}"})
            client.folder, client.process = folder, router
            router.wait_for(lambda: client.ready(1))
            yield client


def documented(heading):
    """The first code block under a heading of the docs."""
    page = (ROOT / "docs/agents.md").read_text()
    return re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture
def loop(server, tmp_path):
    """Runs two sessions of an agent, and checks them. It returns the last prompt.

    `arguments` are the tool's, for a file. `beside` is a call that is made along with the first.
    """

    def run(client, command, tool, arguments, shell="", files=None, beside=None):
        home, work = tmp_path / "home", tmp_path / "work"
        for folder, texts in (home, files or {}), (work, SECRETS):
            folder.mkdir()
            for name, text in texts.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
        calls = [xml_call(tool, **arguments(work / name)) for name in SECRETS]
        calls[0] += f"\n{beside}" if beside else ""
        calls[1] = calls[1].removeprefix("<tool_call>\n")  # a slip that real models make
        script = {"tool": tool, "calls": dict(zip(SECRETS.values(), calls, strict=True))}
        (server.folder / "script.json").write_text(json.dumps(script))
        path = f"{programs(client)}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"

        def session(question):
            (log := server.folder / "steps.jsonl").write_text("")
            done = subprocess.run(
                ["bash", "-c", f'{shell}\nexec "$@"', "bash", *command, question],
                env={"HOME": str(home), "PATH": path, "BATON_API_KEY": KEY},
                cwd=work,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
            )
            print(done.stdout, done.stderr)
            steps = [json.loads(line) for line in log.read_text().splitlines()]
            steps = [step for step in steps if step["in_loop"]]
            print("prompt and cached tokens:", [(step["tokens"], step["cached"]) for step in steps])
            assert done.returncode == 0 and " ".join(SECRETS.values()) in done.stdout
            assert len(steps) == len(SECRETS) + 1 and all(step["is_allowed"] for step in steps)
            for before, step in pairwise(steps):
                assert step["cached"] >= before["tokens"] - FEW_TOKENS
            return steps

        session("Read the notes, and tell me what they say.")
        first, *_, last = session("What is in the notes?")
        assert first["cached"] >= first["system_tokens"]
        server.assert_clean()
        return last["prompt"]

    return run


def test_codex_cli_completes_a_tool_loop_from_the_cache(loop):
    command = ["codex", "exec", "--skip-git-repo-check"]
    files = {".codex/config.toml": documented("Codex CLI")}
    goal = xml_call("goals__get_goal")  # a function of a namespace
    prompt = loop(
        "codex",
        command,
        "exec_command",
        lambda path: {"cmd": f"cat {path}"},
        files=files,
        beside=goal,
    )
    assert '{"goal":null' in prompt


def test_claude_code_completes_a_tool_loop_from_the_cache(loop):
    shell, search = documented("Claude Code"), xml_call("ToolSearch", query="select:NotebookEdit")
    command = ["claude", "--print"]
    prompt = loop("claude", command, "Read", lambda path: {"file_path": path}, shell, beside=search)
    assert "notebook_path" in prompt  # a parameter of the tool that was searched for


def test_opencode_completes_a_tool_loop_from_the_cache(loop):
    files = {".config/opencode/opencode.json": documented("OpenCode")}
    loop("opencode", ["opencode", "run"], "read", lambda path: {"filePath": path}, files=files)


@pytest.mark.parametrize("mode", ["whole", "streamed", "stored", "chat"])
def test_the_agents_sdk_completes_a_tool_loop_from_the_cache(loop, mode):
    command = ["python", Path(__file__).with_name("with_agents.py"), mode]
    shell = documented("OpenAI Agents SDK")
    loop("openai-agents", command, "read", lambda path: {"limit": None, "path": path}, shell)
