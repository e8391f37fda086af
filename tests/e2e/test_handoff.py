"""Handoffs that go wrong, between real processes, by direct copy and over TCP."""

import contextlib
import itertools
import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.handoff.mover import SLOW_BYTES_PER_S
from baton.protocol.peers import PEER_SILENCE_S
from tests.support.checkpoints import END_OF_TURN, build_qwen
from tests.support.faulty import start_faulty
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import route, wait_until

pytest.importorskip("nixl")

TRANSPORTS = {"default": {}, "tcp": {"UCX_TLS": "tcp"}}
SLOTS = 8
# Below every timeout of the handoff, so memory that comes back in time was given back on purpose.
PROMPTLY_S = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Pages of 512 KiB, so that a write outlasts a socket's buffer."""
    return build_qwen(tmp_path_factory.mktemp("wide"), head_dim=256, num_attention_heads=2)


class Fleet:
    def __init__(self, folder, env, scratch, stack):
        self.folder, self._env, self._scratch, self._stack = folder, env, scratch, stack
        self._seeds = itertools.count()
        self.prefill, self.decode = self._start("prefill"), self._start("decode")
        flags = ["--local-prefill-tokens", 0, "--worker-timeout", 3]
        self.server = stack.enter_context(route(folder, [self.prefill, self.decode], *flags))

    def _start(self, role, port=None):
        flags = ["--kv-cache-tokens", 4096, "--state-slots", SLOTS, "--log-format", "json"]
        options = {"folder": self._scratch / role, "env": self._env, "port": port}
        return self._stack.enter_context(start_faulty(role, self.folder, *flags, **options))

    def restart(self, role):
        getattr(self, role).kill()
        new = self._start(role, getattr(self, role).port)
        setattr(self, role, new)
        new.wait_for(lambda: new.pid in [worker["pid"] for worker in self.server.workers(role)])

    def view(self, role):
        (worker,) = self.server.workers(role)
        return worker

    def prompt(self, length):
        return random_prompt(length, seed=f"handoff {next(self._seeds)}")

    def check(self, *replies):
        for reply in replies:
            assert_matches(self.folder, reply.prompt, reply.tokens, reply.logprobs)

    def assert_hands_off(self):
        """The sequence runs on what was sent: the decode worker computes none of its prompt."""
        self.server.assert_clean()
        before = self.view("decode")
        self.check(self.server.complete(self.prompt(150)))
        self.server.assert_clean()
        after = self.view("decode")
        assert after["prefilled_tokens"] == before["prefilled_tokens"]
        assert after["received_bytes"] > before["received_bytes"]


@pytest.fixture(scope="module", params=TRANSPORTS)
def started(request, folder, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Fleet(folder, TRANSPORTS[request.param], tmp_path_factory.mktemp("faults"), stack)


def in_make_test(*transports):
    """The test runs over the others too, in `make test-all`."""
    marks = {name: [pytest.mark.thorough] * (name not in transports) for name in TRANSPORTS}
    params = [pytest.param(name, marks=marks[name]) for name in TRANSPORTS]
    return pytest.mark.parametrize("started", params, indirect=True, scope="module")


# The transport shows only in what becomes of a write that is under way.
ANY_TRANSPORT = in_make_test("default")


@pytest.fixture
def fleet(started):
    """Whatever a test does to it, it must end clean and able to hand off."""
    yield started
    started.assert_hands_off()


def stream(server, body):
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    lines = server.http.post("/v1/completions", json=body).raise_for_status().text.splitlines()
    *events, last = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    choices = [event["choices"][0] for event in events]
    tokens = [token for choice in choices for token in choice.get("token_ids") or []]
    finishes = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    assert last["usage"]["completion_tokens"] == len(tokens)
    return tokens, "".join(choice["text"] for choice in choices), finishes


@pytest.mark.parametrize("count", [1, 2, 3])
@ANY_TRANSPORT
def test_a_reply_that_ends_around_the_handoff_has_exactly_its_tokens(fleet, count):
    prompt = fleet.prompt(70)
    tokens, _, finishes = stream(fleet.server, fleet.server.body(prompt, count))
    assert (len(tokens), finishes) == (count, ["length"])
    assert_matches(fleet.folder, prompt, tokens)
    fleet.server.assert_clean(PROMPTLY_S)


@ANY_TRANSPORT
def test_one_id_can_be_followed_through_both_workers_logs(fleet):
    def events(worker):
        lines = [json.loads(line) for line in worker.output.splitlines() if line.startswith("{")]
        return " ".join(line["message"] for line in lines if line.get("request") == "a/b")

    body, headers = fleet.server.body(fleet.prompt(70)), {"x-request-id": "a/b"}
    fleet.server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
    fleet.server.assert_clean()
    assert re.search("was taken in .* was handed off to decode-", events(fleet.prefill))
    assert re.search("arrived from prefill-.* finished: length", events(fleet.decode))


@ANY_TRANSPORT
def test_the_first_token_may_be_the_end_token(fleet):
    body = fleet.server.body(fleet.prompt(70), ignore_eos=False, logit_bias={END_OF_TURN: 100})
    assert stream(fleet.server, body) == ([END_OF_TURN], "", ["stop"])
    fleet.server.assert_clean(PROMPTLY_S)


@ANY_TRANSPORT
def test_the_first_token_may_be_a_stop_string(fleet):
    word = fleet.server.http.post("/detokenize", json={"tokens": [1000]}).json()["prompt"]
    body = fleet.server.body(fleet.prompt(70), 500, stop=word, logit_bias={1000: 100})
    assert stream(fleet.server, body) == ([1000], "", ["stop"])
    fleet.server.assert_clean(PROMPTLY_S)


@pytest.mark.parametrize(
    ("role", "fault", "length"),
    [
        ("decode", "refuse", 200),
        ("prefill", "lose_slot", 200),
        ("prefill", "lose_page", 200),
        ("prefill", "lose_page", 1100),
    ],
)
@ANY_TRANSPORT
def test_a_handoff_that_is_refused_or_loses_a_piece_is_recomputed(fleet, role, fault, length):
    before, fences = fleet.view("decode"), fleet.decode.output.count("to fence off")
    with getattr(fleet, role).faults.on(fault):
        reply = fleet.server.complete(fleet.prompt(length))
    fleet.check(reply)
    fleet.server.assert_clean(PROMPTLY_S)
    assert fleet.view("decode")["prefilled_tokens"] - before["prefilled_tokens"] >= length
    assert fleet.decode.output.count("to fence off") - fences == (fault != "refuse")
    # Nothing of the partial copy was cached either.
    fleet.check(fleet.server.complete(reply.prompt + reply.tokens))


@ANY_TRANSPORT
def test_a_client_that_leaves_while_queued_or_in_prefill_frees_both_sides(fleet):
    server, before = fleet.server, fleet.view("prefill")["prefilled_tokens"]
    with fleet.prefill.faults.on("slow_steps"):
        with contextlib.ExitStack() as clients:
            for _ in range(6):
                clients.enter_context(server.abandoned(server.body(fleet.prompt(3000), 500)))
            wait_until(lambda: fleet.view("prefill")["waiting"] and fleet.view("decode")["running"])
        server.assert_clean(PROMPTLY_S)
    assert server.total("waiting") == 0
    assert fleet.view("prefill")["prefilled_tokens"] - before < 3 * 3000


def test_a_client_that_leaves_in_transfer_frees_both_sides_once_the_write_ends(fleet):
    server = fleet.server
    with fleet.prefill.faults.on("hold_writes"):
        with server.abandoned(server.body(fleet.prompt(200), 500)):
            fleet.prefill.faults.wait_for("hold_writes")
        wait_until(lambda: fleet.view("decode")["slots"]["quarantined"] == 1, PROMPTLY_S)
    server.assert_clean(PROMPTLY_S)


def test_the_late_write_of_a_sender_that_froze_hits_no_other_request(fleet):
    server = fleet.server
    with fleet.prefill.faults.on("freeze"):
        retried = server.complete(fleet.prompt(200))
    try:
        fleet.check(retried)
        wait_until(lambda: fleet.view("decode")["slots"]["quarantined"] == 1)
        # These take every other slot and nearly every other page, and run while the write lands.
        prompts = [fleet.prompt(440) for _ in range(SLOTS - 1)]
        with ThreadPoolExecutor(1) as pool, fleet.decode.faults.on("slow_steps"):
            bystanders = pool.submit(server.complete_all, prompts, 70)
            wait_until(
                lambda: (v := fleet.view("decode"))["running"] > 5 and not v["queued_tokens"]
            )
            assert fleet.view("decode")["pages"]["quarantined"] == 4
            fleet.prefill.signal(signal.SIGCONT)
            wait_until(lambda: fleet.view("decode")["pages"]["quarantined"] == 0)
    finally:
        fleet.prefill.signal(signal.SIGCONT)
    fleet.check(*bystanders.result())
    wait_until(lambda: server.workers("prefill"))


@in_make_test("tcp")
def test_a_receiver_that_freezes_past_the_links_timeout_is_clean_once_it_thaws(fleet):
    with fleet.prefill.faults.on("hold_writes"), ThreadPoolExecutor(1) as pool:
        reply = pool.submit(fleet.server.complete, fleet.prompt(500))
        fleet.prefill.faults.wait_for("hold_writes")
        fleet.decode.signal(signal.SIGSTOP)
        (fleet.prefill.faults.folder / "hold_writes").unlink()
        time.sleep(PEER_SILENCE_S + 1)
        fleet.decode.signal(signal.SIGCONT)
        fleet.check(reply.result())


@ANY_TRANSPORT
def test_a_full_decode_worker_holds_prefill_back_and_nothing_deadlocks(fleet):
    def backed_up():
        prefill, decode = fleet.view("prefill"), fleet.view("decode")
        return decode["running"] == prefill["running"] == SLOTS and prefill["waiting"]

    before = fleet.view("decode")["prefilled_tokens"]
    prompts = [fleet.prompt(20 + 3 * n) for n in range(40)]
    with ThreadPoolExecutor(1) as pool, fleet.decode.faults.on("slow_steps"):
        replies = pool.submit(fleet.server.complete_all, prompts, 40, stop_token_ids=[*range(99)])
        wait_until(backed_up)
    fleet.check(*replies.result())
    fleet.server.assert_clean()
    assert fleet.view("decode")["prefilled_tokens"] == before


@ANY_TRANSPORT
def test_bandwidth_is_exported_and_a_slow_link_is_warned_of(fleet):
    def exported():
        pattern = r'baton_fleet_link_bytes_per_second\{role="prefill"\} (\S+)'
        return float(re.search(pattern, fleet.server.http.get("/metrics").text)[1])

    fleet.server.complete_all([fleet.prompt(512) for _ in range(2)])
    fleet.server.assert_clean()
    assert exported() > 0
    with fleet.prefill.faults.on("slow_writes"):
        for _ in range(4):
            fleet.server.complete(fleet.prompt(512))
    assert 0 < exported() < SLOW_BYTES_PER_S["cpu"]
    assert "likely go over TCP" in fleet.prefill.output


@in_make_test("tcp")
def test_a_worker_killed_three_times_on_one_port_under_load_costs_no_request(fleet):
    done, replies = threading.Event(), []

    def load():
        for _ in range(2000):
            replies.append(fleet.server.complete(fleet.prompt(130), 6))
            if done.wait(0.2):
                return

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            # Stopped first, so that it dies with a write open.
            with fleet.prefill.faults.on("freeze"):
                fleet.prefill.faults.wait_for("freeze")
            fleet.restart("prefill")
            for _ in range(2):
                with fleet.prefill.faults.on("hold_writes"):
                    fleet.prefill.faults.wait_for("hold_writes")
                    fleet.decode.kill()
                fleet.restart("decode")
        finally:
            done.set()
        for client in clients:
            client.result()
    fleet.check(*replies)


def test_workers_that_have_handed_off_exit_with_0_when_drained(started):
    started.assert_hands_off()
    for worker in started.prefill, started.decode:
        worker.signal(signal.SIGTERM)
    assert [started.prefill.wait(), started.decode.wait()] == [0, 0]
