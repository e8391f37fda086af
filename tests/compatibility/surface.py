"""What others rely on, as sets of lines, of whichever Baton is on the path.

`record.py` saves the release's lines. Today's Baton may add lines, and may lose none.
"""

import contextlib
import json
import re
import shutil
from pathlib import Path

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

from baton_launcher.cli import app
from tests.support.checkpoints import write_tokenizer
from tests.support.servers import free_port, route, start_worker

RECORDED = Path(__file__).parent / "release"
WORKER_ROUTES = ("/health", "/ready", "/metrics")
_CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
_REPLY = {"max_tokens": 2, "temperature": 0}
_TEXT = {"logit_bias": {"65": 100}} | _REPLY  # so that a reply is text, whatever the weights
REQUESTS = {
    "/v1/completions": {"prompt": [1000] * 100, "logprobs": 1, "return_token_ids": True} | _TEXT,
    "/v1/chat/completions": {"logprobs": True, "top_logprobs": 1} | _CHAT | _TEXT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2, "temperature": 0},
    "/v1/messages": _CHAT | _REPLY,
    "/v1/messages/count_tokens": _CHAT,
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [72]},
    "/v1/models": None,
    "/admin/workers": None,
}


def recorded(name):
    return set((RECORDED / f"{name}.txt").read_text().splitlines())


def flags():
    """With the values that each takes, and the environment variable that sets it."""
    root = typer.main.get_command(app)
    for name, command in {"baton": root, **root.commands}.items():
        for parameter in command.params:
            for spelling in parameter.opts + parameter.secondary_opts:
                yield f"{name} {spelling}"
            first = f"{name} {parameter.opts[0]}"
            if parameter.multiple:
                yield f"{first} may be repeated"
            if parameter.envvar:
                yield f"{first} is read from {parameter.envvar}"
            if choices := re.search(r"One of: (.*?)\.( |$)", parameter.help or ""):
                yield from (f"{first} takes {choice}" for choice in choices[1].split(", "))


def chart_values(chart):
    schema = json.loads((chart / "values.schema.json").read_text())
    return _schema_lines(schema, schema, "")


def _schema_lines(schema, document, path):
    """Each field of a JSON Schema, and each value that an enum allows."""
    if reference := schema.get("$ref"):
        schema = document
        for key in reference.split("/")[1:]:
            schema = schema[key]
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _schema_lines(field, document, f"{path}.{name}")
    yield from (f"{path} takes {value}" for value in schema.get("enum", []))
    items = [schema["items"]] if isinstance(schema.get("items"), dict) else []
    for part in items + schema.get("anyOf", []) + schema.get("oneOf", []) + schema.get("allOf", []):
        yield from _schema_lines(part, document, path)


@contextlib.contextmanager
def fleet(folder):
    """A router with a worker of each role. `probes` is the URL of one worker's own routes."""
    shutil.copy(RECORDED / "config.json", folder)
    write_tokenizer(folder)
    dummy, port = ("--load-format", "dummy"), free_port()
    with (
        start_worker("prefill", folder, *dummy) as prefill,
        start_worker("decode", folder, *dummy, "--http-port", port) as decode,
        route(folder, [prefill, decode], *dummy, "--local-prefill-tokens", 0) as client,
    ):
        client.probes = f"http://127.0.0.1:{port}"
        assert client.complete([1000] * 100).prefill_id
        yield client


def routes(client):
    """With the fields that each takes, and those that it answers with."""
    document = client.http.get("/openapi.json").raise_for_status().json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _schema_lines(content["schema"], document, f"{path} request")
    for path, body in REQUESTS.items():
        response = client.http.request("POST" if body else "GET", path, json=body)
        assert response.status_code == 200, response.text
        yield from _key_lines(response.json(), f"{path} response")
        yield from (f"{path} header {name}" for name in response.headers if name.startswith("x-"))
    for path in WORKER_ROUTES:
        if httpx.get(client.probes + path, trust_env=False).is_success:
            yield f"GET {path} of a worker"


def _key_lines(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _key_lines(item, path)
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs"):  # keyed by token
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _key_lines(item, f"{path}.{key}")


def metrics(client):
    """With their types, and the values of their labels."""
    for owner, url in {"router": client.url, "worker": client.probes}.items():
        text = httpx.get(f"{url}/metrics", trust_env=False).text
        for family in text_string_to_metric_families(text):
            if family.name.endswith("_created"):
                continue  # prometheus_client's own, beside each counter
            yield f"{owner} {family.name} is a {family.type}"
            for sample in family.samples:
                for label, value in sample.labels.items():
                    shown = "" if label in ("le", "worker") else f"={value}"
                    yield f"{owner} {family.name} has {label}{shown}"


def fingerprint(client):
    """Workers of two versions hand off to each other only if theirs are equal."""
    return (f"{key}: {value}" for key, value in client.workers()[0]["fingerprint"].items())
