"""What keeps one request from stalling the others, shown by counts and order and not by time."""

import base64
import http.server
import json
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from baton_router.api import body as body_module
from baton_router.api import completions, documents, images
from baton_router.api.chat_request import ChatRequest
from baton_router.generation import GenerationError
from baton_router.text import tokenizer as tokenizer_module
from baton_router.text import trial
from tests.router.api.scripted_api import scripted_api
from tests.router.api.test_exposure import connect
from tests.support.images import build_seeing_qwen, noise, saved
from tests.support.servers import wait_until

HI = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
MIB = 2**20


@pytest.fixture(scope="module")
def small(folder):
    limits = {"max_preparing_requests": 2, "max_held_bytes": 4 * MIB, "max_reply_bytes": 10_000}
    with scripted_api(folder, max_body_values=2000, max_echo_tokens=600, **limits) as api:
        yield api


class Gate:
    """Holds the calls of a function that `when` picks, until the block ends."""

    def __init__(self, monkeypatch, owner, name, when=lambda *_: True):
        self.held, self._open, original = 0, threading.Event(), getattr(owner, name)

        def gated(*arguments):
            if when(*arguments):
                self.held += 1
                assert self._open.wait(30)
            return original(*arguments)

        monkeypatch.setattr(owner, name, gated)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.set()


def post_three_to_a_lane_of_two(api, pool, bodies):
    """One must be refused while the others are held. Returns those others."""
    posts = [pool.submit(api.http.post, CHAT, json=body) for body in bodies]
    refused = wait_until(lambda: next((post for post in posts if post.done()), None))
    assert (refused.result().status_code, refused.result().headers["retry-after"]) == (429, "1")
    return [post for post in posts if post is not refused]


def test_a_body_of_too_many_values_is_refused_without_being_decoded(api, monkeypatch):
    monkeypatch.setattr(msgspec.json, "decode", None)
    message = json.dumps(HI[0]).encode()
    response = api.http.post(CHAT, content=b'{"messages":[%b]}' % b",".join([message] * 800_000))
    assert response.status_code == 400 and "--max-body-values" in response.text


def test_json_inside_strings_has_the_same_limit_in_all(small):
    def chat(calls):
        call = {"function": {"name": "f", "arguments": json.dumps({"a": [1] * 800})}}
        messages = [*HI, {"role": "assistant", "tool_calls": [call] * calls}]
        return small.http.post(CHAT, json={"messages": messages})

    assert chat(2).status_code == 200
    assert "--max-body-values" in chat(3).json()["error"]["message"]


@pytest.mark.parametrize("slice_bytes", [1, 2, 3, 7, 1000])
def test_values_are_counted_past_any_text_wherever_it_is_sliced(monkeypatch, slice_bytes):
    monkeypatch.setattr(body_module, "_SLICE_BYTES", slice_bytes)
    texts = ["".join(random.Random(seed).choices('\\\\"[{,é', k=9)) for seed in range(50)]
    data = json.dumps({"texts": texts, "numbers": [1, 2, 3]}).encode()
    assert body_module._count_values(data, 10**9) == 8 * (50 + 2 + 3) + 49 + 1 + 2


def test_large_bodies_wait_in_a_short_queue_that_small_ones_are_not_in(small, monkeypatch):
    large = {"messages": HI, "user": "u" * (2 * MIB), "seed": 1}
    with ThreadPoolExecutor(3) as pool:
        with Gate(monkeypatch, ChatRequest, "to_spec", lambda body, _: body.seed) as gate:
            waiting = post_three_to_a_lane_of_two(small, pool, [large] * 3)
            assert small.http.post(CHAT, json={"messages": HI}).status_code == 200
            wait_until(lambda: gate.held == 1)
        assert [post.result().status_code for post in waiting] == [200, 200]


def test_large_requests_share_a_bounded_room_that_a_header_alone_takes_none_of(small):
    large = {"prompt": "Hi", "user": "u" * (4 * MIB)}
    with connect(small, {}, missing_bytes=30 * MIB):
        assert small.http.post(COMPLETE, json=large).status_code == 200
    with connect(small, large, missing_bytes=1):
        wait_until(lambda: "--max-held-bytes" in small.http.post(COMPLETE, json=large).text)
        assert small.http.post(COMPLETE, json={"prompt": "Hi"}).status_code == 200
    wait_until(lambda: small.http.post(COMPLETE, json=large).status_code == 200)


def test_new_grammars_wait_in_a_short_queue_that_other_requests_are_not_in(small, monkeypatch):
    def chat(pattern):
        return {"messages": HI, "structured_outputs": {"regex": pattern}}

    assert small.http.post(CHAT, json=chat("known")).status_code == 200
    with ThreadPoolExecutor(3) as pool:
        with Gate(monkeypatch, trial, "fault"):
            waiting = post_three_to_a_lane_of_two(small, pool, [chat(f"new{n}") for n in range(3)])
            for body in chat("known"), {"messages": HI}:
                assert small.http.post(CHAT, json=body).status_code == 200
        assert [post.result().status_code for post in waiting] == [200, 200]


def test_one_process_tries_many_grammars_and_another_follows_its_death(monkeypatch):
    monkeypatch.setattr(trial, "_RETIRE_AFTER_S", 1000)
    trial._retire_all()
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    assert [trial.fault(f'start: "trial {number}"') for number in range(100)] == [None] * 100
    assert "missing" in trial.fault("start: missing")
    assert len(started) == 1
    started[0].kill()
    started[0].wait()
    assert trial.fault('start: "after a death"') is None


def test_slow_image_hosts_take_no_thread_that_bodies_need(tmp_path):
    asked, answer = [], threading.Event()

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            answer.wait(30)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(saved(noise(16, 16)))

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as host,
        scripted_api(build_seeing_qwen(tmp_path), allowed_media_domains=("127.0.0.1",)) as api,
        ThreadPoolExecutor(9) as pool,
    ):
        threading.Thread(target=host.serve_forever, daemon=True).start()
        part = {"type": "image_url", "image_url": f"http://127.0.0.1:{host.server_port}/a"}
        body = {"messages": [{"role": "user", "content": [part]}]}
        posts = [pool.submit(api.http.post, CHAT, json=body) for _ in range(9)]
        wait_until(lambda: len(asked) == 9)
        assert api.http.post(CHAT, json={"messages": HI}).status_code == 200
        assert not any(post.done() for post in posts)
        answer.set()
        assert [post.result().status_code for post in posts] == [200] * 9
        host.shutdown()


@pytest.mark.parametrize("path", [CHAT, COMPLETE, "/v1/responses", "/v1/messages"])
def test_a_full_queue_is_told_before_the_body_is_decoded(api, path):
    api.backend.no_room = GenerationError(429, "The queue is full.", retry_after_s=3)
    response = api.http.post(path, content=b"not JSON")
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")


@pytest.mark.parametrize(
    ("fields", "most"),
    [({"echo": True, "logprobs": 5}, 10), ({"echo": True}, 60), ({"return_token_ids": True}, 60)],
)
def test_what_choices_repeat_of_the_prompt_has_one_limit(small, fields, most):
    def complete(n):
        body = {"prompt": [20] * 10, "n": n, "stream": True} | fields
        return small.http.post(COMPLETE, json=body)

    assert complete(most).status_code == 200
    assert complete(most + 1).status_code == 400 and "--max-echo-tokens" in complete(most + 1).text


@pytest.mark.parametrize("stream", [True, False])
def test_an_echo_is_written_once_for_all_choices_and_a_part_at_a_time(api, monkeypatch, stream):
    scored, logprobs = [], completions._Writer.logprobs

    def counted(writer, tokens, scores):
        scored.append(len(tokens))
        return logprobs(writer, tokens, scores)

    monkeypatch.setattr(completions._Writer, "logprobs", counted)
    body = {"prompt": [20] * 2000, "n": 8, "echo": True, "logprobs": 2, "max_tokens": 1}
    text = api.http.post(COMPLETE, json=body | {"stream": stream}).text
    events = text.removesuffix("data: [DONE]\n\n").split("data: ")[stream:]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [2001] * 8
    assert (sum(scored), max(scored)) == (2000 + 8, 512)


@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": HI}), (COMPLETE, {"prompt": "a"})])
def test_a_whole_reply_has_a_limit_and_a_stream_has_none(small, monkeypatch, path, body):
    monkeypatch.setattr(small.backend, "tokens", [1000] * 5000)
    body |= {"max_tokens": 5000}
    response = small.http.post(path, json=body)
    assert response.status_code == 400 and "--max-reply-bytes" in response.text
    assert small.backend.replies[-1].sent < 5000
    small.backend.tokens_per_delta = 100
    assert '"length"' in small.http.post(path, json=body | {"stream": True}).text
    small.backend.tokens_per_delta = 1


def test_prompts_share_one_bias_and_one_grammar_and_have_their_own_seeds(api):
    body = {"prompt": ["a", "b"], "logit_bias": {"5": 1}, "structured_outputs": {"regex": "a+"}}
    api.http.post(COMPLETE, json=body).raise_for_status()
    one, other = (each.sampling for each in api.backend.replies[-1].generations)
    assert one.logit_bias is other.logit_bias and one.grammar and one.grammar is other.grammar
    assert one.seed != other.seed


@pytest.mark.parametrize("size", [1, 2, 5, 7])
def test_slices_change_neither_a_disguise_nor_a_data_url(monkeypatch, size):
    disguise, text = tokenizer_module.Disguise(["<a>", "<|long|>"]), "x<|long|><<a><a<a>"
    assert disguise(text).split(tokenizer_module._DISGUISE) == ["x<", "|long|><<", "a><a<", "a>"]
    whole, data = disguise(text), random.Random(size).randbytes(100)
    monkeypatch.setattr(tokenizer_module, "_SEARCH_CHARS", size)
    monkeypatch.setattr(documents, "_SLICE_CHARS", size)
    assert disguise(text) == whole
    for payload in base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"="):
        assert images._decode(f"data:image/png;base64,{payload.decode()}") == data
