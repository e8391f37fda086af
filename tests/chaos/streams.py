"""Streamed completions that a test can watch while it breaks things."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import wait_until

NUMBERS = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 100, "maxItems": 100}
KINDS = {
    "greedy": {},
    "sampled": {"temperature": 0.9, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.2},
    "schema": {"temperature": 0.9, "seed": 6, "ignore_eos": False},
}
KINDS["schema"]["structured_outputs"] = {"json": NUMBERS}


def prompt_of(length, seed):
    return random.Random(seed).choices(range(300, 1000), k=length)


class Stream(threading.Thread):
    """`run` reads it here and now, and `start` on a thread of its own."""

    def __init__(self, client, prompt, max_tokens, leave_after=None, **fields):
        super().__init__(daemon=True)
        self.client, self.leave_after = client, leave_after
        self.body = client.body(prompt, max_tokens, stream=True, logprobs=None, **fields)
        self.tokens, self.times, self.text = [], [], ""
        self.headers, self.finish, self.error = {}, None, None

    def run(self):
        try:
            with self.client.http.stream("POST", "/v1/completions", json=self.body) as response:
                assert response.status_code == 200, response.read()
                self.headers = response.headers
                for line in response.iter_lines():
                    if line.startswith("data: {"):
                        self._take(json.loads(line[6:]))
                    if self.leave_after is not None and len(self.tokens) >= self.leave_after:
                        return
            assert self.finish, "the stream ended without a finish reason"
        except Exception as error:
            self.error = error

    def result(self):
        """The tokens of a stream that has ended well."""
        if self.ident:
            self.join(180)
        assert not self.is_alive() and self.error is None, self.error
        return self.tokens

    def _take(self, event):
        assert "error" not in event, event
        for choice in event["choices"]:
            self.tokens += choice.get("token_ids") or []
            self.text += choice["text"]
            self.times.append(time.monotonic())
            self.finish = choice["finish_reason"]


def begin(streams):
    """Start them all, and wait until each is decoding."""
    for stream in streams:
        stream.start()
    wait_until(lambda: all(len(stream.tokens) > 2 or stream.error for stream in streams), 90)
    return streams


def begin_on(worker, make):
    """Begin streams of `make(seed)` until this decode worker runs one of them.

    How many that takes depends on the speeds that the workers have measured.
    """
    streams, running = [], []
    while worker not in running:
        assert len(streams) < 48, f"they all went to {set(running)}"
        streams += begin([make(len(streams) + more) for more in range(4)])
        running = [stream.headers["x-baton-decode"] for stream in streams if not stream.finish]
    return streams


def run_all(streams, at_once=None):
    with ThreadPoolExecutor(at_once or len(streams)) as pool:
        list(pool.map(Stream.run, streams))
    return [stream.result() for stream in streams]
