"""The chart, installed as `baton` in a namespace of its own, and clients that stream from it."""

import contextlib
import json
import math
import os
import subprocess
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

from tests.support.chart import CHART, tool
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import wait_until

IMAGE = os.environ.get("CLUSTER_IMAGE", "")
API_KEY = "a-test-key"
SEATS = 8
PATIENCE_S = 900


def image_values(image):
    repository, _, tag = image.rpartition(":")
    return {"repository": repository, "tag": tag}


class Release:
    def __init__(self, namespace, folder):
        self.namespace = namespace
        self.host = f"{namespace}.test"
        self.url = None
        self._values = Path(folder, "values.json")
        self._stored = {}

    def run(self, *command, check=True, input=None):
        program, *arguments = map(str, command)
        line = [program, "--namespace", self.namespace, *arguments]
        done = subprocess.run(line, input=input, capture_output=True, text=True)
        assert done.returncode == 0 or not check, f"{command}\n{done.stdout}\n{done.stderr}"
        return done

    def kubectl(self, *arguments):
        return self.run("kubectl", *arguments).stdout

    def helm(self, *arguments, check=True):
        return self.run(tool("helm"), *arguments, check=check)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def apply(self, manifest):
        self.run("kubectl", "apply", "-f", "-", input=json.dumps({"apiVersion": "v1"} | manifest))

    def store(self, name, folder):
        """Each file becomes a ConfigMap, since a cluster may have no other storage."""
        self._stored[name] = [file.name for file in folder.iterdir()]
        for number, file in enumerate(self._stored[name]):
            self.kubectl("create", "configmap", f"{name}-{number}", f"--from-file={folder / file}")

    def volume(self, **places):
        """It holds each stored folder at the given path."""
        sources = [
            {"name": f"{name}-{number}", "items": [{"key": file, "path": str(Path(place, file))}]}
            for name, place in places.items()
            for number, file in enumerate(self._stored[name])
        ]
        return {"projected": {"sources": [{"configMap": each} for each in sources]}}

    def values(self):
        """All but the model's, and only those that the last release has."""
        small = {"requests": {"cpu": "50m", "memory": "256Mi"}}
        redis = os.environ.get("CLUSTER_REDIS_IMAGE")
        ingress = os.environ.get("CLUSTER_INGRESS_CLASS")
        ingress = ingress or self.get("ingressclasses")["items"][0]["metadata"]["name"]
        return {
            "image": image_values(IMAGE),
            "redis": {"image": redis} if redis else {},
            "ingress": {"className": ingress, "host": self.host},
            "secrets": {"apiKeys": "keys"},
            "drainSeconds": 180,
            "slo": {"ttftSeconds": 30, "tpotSeconds": 3},
            "router": {"resources": small, "args": ["--local-prefill-tokens=0"]},
            "worker": {
                "gpu": False,
                "stallSeconds": 20,
                "resources": small,
                "args": ["--kv-cache-tokens=32768", "--state-slots=64", f"--max-num-seqs={SEATS}"],
            },
            "test": {"requests": 8, "replyTokens": 16, "minGigabytesPerSecond": 0.0001},
        }

    def install(self, values, chart=CHART):
        """It returns once the ingress answers."""
        self.upgrade(values, chart=chart)
        self.settle()
        self.url = os.environ.get("CLUSTER_INGRESS_URL") or self._ingress_url()
        with self.client() as client:
            self.wait(lambda: client.get("/v1/models").status_code == 200)

    def _ingress_url(self):
        def reported():
            return self.get("ingress", "baton-api")["status"]["loadBalancer"].get("ingress")

        address = self.wait(reported, 120)[0]
        return f"http://{address.get('ip') or address['hostname']}"

    def upgrade(self, values, check=True, chart=CHART, keep="--reuse-values"):
        """Changes these values and keeps the others."""
        self._values.write_text(json.dumps(values))
        arguments = ["--install", "baton", chart, keep, "--values", self._values]
        return self.helm("upgrade", *arguments, check=check)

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
        heads, *rows = [line.split() for line in self.in_router("baton", "status").splitlines()]
        at = heads.index("Running")
        running, address = max((int(r[at]), r[1]) for r in rows if r[0].startswith("decode-"))
        assert running > 0, rows
        address = address.rpartition(":")[0]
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


def stream(client, prompt, length, seconds=math.inf, model=None):
    """It hangs up once it has been reading for `seconds`."""
    result = Stream(prompt)
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True} | ({"model": model} if model else {})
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
def load(release, lengths=(20, 20, 100, 200, 400, 400), key=API_KEY, model=None):
    """A client for each length, streaming without pause. Yields the streams, and none may fail."""
    streams, stop = [], threading.Event()

    def keep_asking(number, length):
        with release.client(key) as client:
            while not stop.is_set():
                streams.append(stream(client, random_prompt(70, number), length, model=model))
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


def writers_of(streams, models):
    """The models that wrote the streams. Each must be one model's from start to end."""
    seen = set()
    for prompt, tokens in {(tuple(each.prompt), tuple(each.tokens)) for each in streams}:
        for name, folder in models.items():
            try:
                assert_matches(folder, prompt, tokens)
            except AssertionError:
                continue
            seen.add(name)
            break
        else:
            pytest.fail(f"a reply of {len(tokens)} tokens is none of {list(models)}'s")
    return seen
