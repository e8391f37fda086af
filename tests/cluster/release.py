"""The chart, installed as `baton` in a namespace of its own, and clients that stream from it."""

import contextlib
import json
import math
import subprocess
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.support.chart import CHART, tool
from tests.support.reference import random_prompt
from tests.support.servers import wait_until

API_KEY = "a-test-key"
PATIENCE_S = 900


class Release:
    def __init__(self, namespace, folder):
        self.namespace = namespace
        self.host = f"{namespace}.test"
        self.url = None
        self._values = Path(folder, "values.json")

    def run(self, *command, check=True):
        program, *arguments = map(str, command)
        done = subprocess.run(
            [program, "--namespace", self.namespace, *arguments], capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, f"{command}\n{done.stdout}\n{done.stderr}"
        return done

    def kubectl(self, *arguments):
        return self.run("kubectl", *arguments).stdout

    def helm(self, *arguments, check=True):
        return self.run(tool("helm"), *arguments, check=check)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def upgrade(self, values, *flags, check=True):
        """Installs the release, or changes these values and keeps the others."""
        self._values.write_text(json.dumps(values))
        arguments = ["--install", "baton", CHART, "--reuse-values", "--values", self._values]
        return self.helm("upgrade", *arguments, *flags, check=check)

    def pods(self, component):
        selector = f"app.kubernetes.io/component={component}"
        return {pod["metadata"]["name"]: pod for pod in self.get("pods", "-l", selector)["items"]}

    def restarts(self, component):
        return {
            name: sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))
            for name, pod in self.pods(component).items()
        }

    def replicas(self, component):
        return self.get("deployment", f"baton-{component}")["spec"]["replicas"]

    def settle(self):
        """Every rollout is over, and the old pods are gone."""
        for deployment in self.kubectl("get", "deployments", "--output", "name").split():
            self.kubectl("rollout", "status", deployment, f"--timeout={PATIENCE_S}s")
        self.wait(
            lambda: not any("deletionTimestamp" in p["metadata"] for p in self.get("pods")["items"])
        )

    def wait(self, condition, timeout=PATIENCE_S):
        def patiently():
            return condition() or time.sleep(1)

        return wait_until(patiently, timeout, lambda: self.kubectl("get", "pods"))

    def in_router(self, *command):
        return self.kubectl("exec", "deployment/baton-router", "--", *command)

    def busiest_decode_pod(self):
        rows = [line.split() for line in self.in_router("baton", "status").splitlines()]
        busiest = max((r for r in rows if r[0].startswith("decode-")), key=lambda r: int(r[4]))
        assert int(busiest[4]) > 0, rows
        address = busiest[1].rpartition(":")[0]
        return next(n for n, p in self.pods("decode").items() if p["status"]["podIP"] == address)

    def client(self, key=API_KEY):
        headers = {"Host": self.host, "Authorization": f"Bearer {key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    def logs(self, component):
        lines = [self.kubectl("logs", name) for name in self.pods(component)]
        return [json.loads(line) for line in "".join(lines).splitlines() if line.startswith("{")]


@dataclass
class Stream:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    error: str | None = None


def stream(client, prompt, length, seconds=math.inf):
    """It hangs up once it has been reading for `seconds`."""
    result = Stream(prompt)
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    try:
        with client.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, f"{response.status_code} {response.read()}"
            events = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
            for event in events:
                if event != "[DONE]":
                    chunk = json.loads(event)
                    assert "choices" in chunk, event
                    result.tokens += chunk["choices"][0]["token_ids"]
                    result.times.append(time.monotonic())
                    if result.times[-1] - result.times[0] > seconds:
                        return result
        assert len(result.tokens) == length, f"{len(result.tokens)} tokens of {length}"
    except (AssertionError, httpx.HTTPError) as error:
        result.error = f"{time.strftime('%X')} after {len(result.tokens)} tokens: {error!r}"
    return result


@contextlib.contextmanager
def load(release, lengths=(20, 20, 100, 200, 400, 400)):
    """A client for each length, streaming without pause. Yields the streams, and none may fail."""
    streams, stop = [], threading.Event()

    def keep_asking(number, length):
        with release.client() as client:
            while not stop.is_set():
                streams.append(stream(client, random_prompt(70, number), length))
                stop.wait(1 if streams[-1].error else 0)

    threads = [threading.Thread(target=keep_asking, args=each) for each in enumerate(lengths)]
    for thread in threads:
        thread.start()
    try:
        release.wait(lambda: streams)
        yield streams
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    print(f"{len(streams)} streams")
    assert [each.error for each in streams if each.error] == []
