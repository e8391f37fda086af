"""A handoff between two hosts of one machine, and what follows when their link is cut.

    prefill 10.1.0.2 --- 10.1.0.1 router and client 10.2.0.1 --- 10.2.0.2 decode

Each is a network namespace with no route out. The middle one forwards the workers' packets, so the
link between them can be cut while the router still hears both.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.cluster import metric
from tests.chaos.streams import prompt_of
from tests.support.servers import BATON, ROOT, Process, route, start_worker, wait_until

ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
TOKEN = {"BATON_FLEET_TOKEN": "namespaces"}


def test_requests_outlive_a_cut_link_between_network_namespaces(qwen_folder):
    probe = [*ISOLATED, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(probe):
        pytest.skip("needs unshare, nsenter, ip, and leave to make network namespaces")
    # With a PID namespace as well, nothing outlives the scenario, however it ends.
    command = [*ISOLATED, "--pid", "--kill-child", "--mount-proc", sys.executable]
    command += ["-m", "tests.chaos.test_namespaces", qwen_folder]
    subprocess.run(command, cwd=ROOT, check=True, timeout=240)


def ip(arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


def start_host(stack, role, number, model):
    holder = stack.enter_context(Process(["unshare", "--net", "sleep", "infinity"]))
    wait_until(
        lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")
    )
    inside = ["nsenter", "--target", str(holder.pid), "--net"]
    host, gateway = f"10.{number}.0.2", f"10.{number}.0.1"
    ip(f"link add {role} type veth peer name eth0 netns {holder.pid}")
    ip(f"address add {gateway}/24 dev {role}")
    ip(f"link set {role} up")
    for step in (f"address add {host}/24 dev eth0", "link set eth0 up", "link set lo up"):
        ip(step, inside)
    ip(f"route add default via {gateway}", inside)
    # UCX would otherwise copy straight between the processes, past the link.
    env = TOKEN | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
    flags = ["--host", "0.0.0.0", "--advertise-host", host]
    worker = start_worker(role, model, *flags, env=env, command=[*inside, *BATON])
    worker.address = f"{host}:{worker.port}"
    return stack.enter_context(worker)


def forward(on):
    Path("/proc/sys/net/ipv4/ip_forward").write_text(str(int(on)))


def bytes_sent_to_decode():
    (line,) = [line for line in Path("/proc/net/dev").read_text().splitlines() if "decode:" in line]
    return int(line.partition(":")[2].split()[8])


def scenario(stack, model):
    ip("link set lo up")
    forward(True)
    workers = [start_host(stack, "prefill", 1, model), start_host(stack, "decode", 2, model)]
    flags = ["--local-prefill-tokens", 0, "--worker-timeout", 3]
    client = stack.enter_context(route(model, workers, *flags, env=TOKEN))
    prompt = prompt_of(1000, 0)

    def ask(salt):
        return client.complete(prompt, 16, cache_salt=salt)

    first = ask("whole")
    assert first.prefill_id and metric(client, 'baton_handoffs_total{outcome="ok"}') == 1
    assert 0 < wait_until(lambda: client.total("received_bytes")) <= bytes_sent_to_decode()

    forward(False)
    assert ask("workers apart").tokens == first.tokens
    assert metric(client, 'baton_resumes_total{cause="handoff"}') == 1

    ip("link set prefill down")
    assert ask("prefill worker unreachable").tokens == first.tokens
    assert len(client.workers()) == 1

    ip("link set prefill up")
    forward(True)
    wait_until(lambda: client.ready(2))
    assert ask("mended").tokens == first.tokens
    assert metric(client, 'baton_handoffs_total{outcome="ok"}') == 2
    client.assert_clean()


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        scenario(stack, sys.argv[1])
