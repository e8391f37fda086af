import os
import signal
import socket
import time

import psutil
import pytest

from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import BATON, FRESH_BATON, Process, baton, is_running, serve, wait_until


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    assert processes
    wait_until(
        lambda: not any(is_running(each.pid) for each in processes), 10, "the children to end"
    )


def failure(*arguments):
    """The one line that a command fails with, after any log lines."""
    run = baton(*arguments, "--log-level", "error")
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    return line


def test_a_port_in_use_gets_one_line(llama_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure("serve", llama_folder, "--port", port)
    assert line == f"baton: Port {port} is in use: choose another with --port."


def test_a_missing_model_gets_one_line(tmp_path):
    assert "There is no folder" in failure("serve", tmp_path / "missing", "--port", 0)


def test_too_little_memory_gets_one_line_however_many_workers_lack_it(qwen_folder):
    flags = ["--port", 0, "--prefill", 1, "--kv-cache-tokens", 10**12]
    assert "--kv-cache-tokens" in failure("serve", qwen_folder, *flags)


def test_killing_the_launcher_during_start_up_leaves_no_process(llama_folder):
    with Process([*BATON, "serve", llama_folder, "--port", 0, "--prefill", 1]) as launcher:
        launcher.wait_for(lambda: len(children(launcher)) == 3)
        started = children(launcher)
        launcher.kill()
        assert_gone(started)


def test_killing_the_launcher_leaves_no_process_even_a_frozen_one(llama_folder):
    with serve(llama_folder) as server:
        started = children(server.process)
        os.kill(server.workers()[0]["pid"], signal.SIGSTOP)
        server.process.kill()
        assert_gone(started)


def test_sigterm_lets_a_running_stream_finish(llama_folder):
    with serve(llama_folder) as server:
        started = children(server.process)
        body = server.body([1000], 600, stream=True)
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            server.process.signal(signal.SIGTERM)
            events = response.read().decode()
        assert '"finish_reason":"length"' in events and events.endswith("data: [DONE]\n\n")
        assert server.process.wait() == 0
        assert_gone(started)


def test_a_worker_that_keeps_dying_ends_the_server(llama_folder):
    with serve(llama_folder, "--max-restarts", 0) as server:
        started = children(server.process)
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        assert server.process.wait() == 1
        assert "baton: No decode worker is left: decode-0 was killed" in server.process.output
        assert_gone(started)


class TestASplitServer:
    """One server lives through these, in order."""

    SECRETS = ("first-secret", "second-secret")

    @pytest.fixture(scope="class")
    @staticmethod
    def server(qwen_folder):
        key, token = TestASplitServer.SECRETS
        env = {"BATON_FLEET_TOKEN": token, "BATON_PORT": "tcp://127.0.0.1:80"}
        flags = ["--prefill", 1, "--local-prefill-tokens", 0, "--api-key", key]
        with serve(qwen_folder, *flags, env=env, command=FRESH_BATON) as server:
            assert server.http.get("/v1/models").status_code == 401
            server.http.headers["Authorization"] = f"Bearer {key}"
            assert server.complete(random_prompt(20)).prefill_id
            yield server

    def test_no_secret_is_printed_or_on_a_childs_command_line(self, server):
        shown = server.process.output + str([p.cmdline() for p in children(server.process)])
        assert not [secret for secret in self.SECRETS if secret in shown]

    def test_every_socket_listens_on_loopback(self, server):
        sockets = [c for child in children(server.process) for c in child.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} <= {"127.0.0.1", "::1"}

    def test_only_workers_load_torch(self, server):
        processes = [psutil.Process(server.process.pid), *children(server.process)]
        loaded = {p.pid for p in processes if any("libtorch" in m.path for m in p.memory_maps())}
        assert loaded == {worker["pid"] for worker in server.workers()}

    def test_an_idle_fleet_uses_next_to_no_cpu(self, server):
        server.assert_clean()
        processes = [psutil.Process(server.process.pid), *children(server.process)]

        def used():
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = used()
        time.sleep(2)
        assert used() - before < 0.2

    def test_a_dead_worker_is_restarted_on_its_port(self, server, qwen_folder):
        def ports(worker):
            sockets = psutil.Process(worker["pid"]).net_connections()
            return {c.laddr.port for c in sockets if c.status == "LISTEN"}

        (old,) = server.workers("decode")
        old_ports = ports(old)
        os.kill(old["pid"], signal.SIGKILL)
        (new,) = server.process.wait_for(
            lambda: [w for w in server.workers("decode") if w["id"] != old["id"]]
        )
        assert ports(new) & old_ports
        reply = server.complete(random_prompt(30))
        assert (reply.decode_id, bool(reply.prefill_id)) == (new["id"], True)
        assert_matches(qwen_folder, reply.prompt, reply.tokens, reply.logprobs)

    def test_a_drained_worker_stays_down(self, server):
        (worker,) = server.workers("prefill")
        server.http.post(f"/admin/workers/{worker['id']}/drain").raise_for_status()
        server.process.wait_for_output("prefill-0 has drained")
        assert server.complete(random_prompt(30, seed=1)).prefill_id is None
        assert len(children(server.process)) == 2

    def test_ctrl_c_leaves_no_process(self, server):
        started = children(server.process)
        server.process.signal(signal.SIGINT)
        assert server.process.wait() == 0
        assert_gone(started)
        assert "Traceback" not in server.process.output
