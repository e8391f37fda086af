"""What the load generator reports of servers whose behaviour is known."""

import asyncio
import json
import re
import signal
import time

import msgspec
import pytest

from baton.errors import SetupError
from baton_loadtest.generator import Generator
from baton_loadtest.loadtest import loadtest
from baton_loadtest.options import RunOptions, ServerOptions, WorkloadOptions
from baton_loadtest.report import read_report
from tests.loadtest.scripted import delta, prompt_reply, scripted, text, usage
from tests.support.servers import BATON, Process, baton, free_port, wait_until


@pytest.fixture
def run(tmp_path):
    def run(url, **flags):
        flags = {"json": str(tmp_path / "run.json")} | flags
        structs = [
            kind(
                **{name: value for name, value in (flags | {"url": url}).items() if name in fields}
            )
            for kind in (ServerOptions, WorkloadOptions, RunOptions)
            for fields in [kind.__struct_fields__]
        ]
        status = loadtest(*structs)
        run.report = read_report(flags["json"])
        return status, run.report.runs[0]

    return run


def caching_script():
    """It reports the longest prefix that a prompt shares with an earlier prompt and its reply."""
    seen = []

    async def script(body):
        prompt, reply = body["prompt"], [7] * body["max_tokens"]
        cached = 0
        for earlier in seen:
            pairs = enumerate(zip(prompt, earlier, strict=False))
            same = next((n for n, (a, b) in pairs if a != b), min(len(prompt), len(earlier)))
            cached = max(cached, same)
        seen.append(prompt + reply)
        yield text(finish="length", token_ids=reply if body.get("return_token_ids") else None)
        yield usage(len(reply), len(prompt), cached)

    return script


def test_a_servers_own_split_is_shown_beside_a_run_that_has_none(run, tmp_path, capsys):
    timings = iter([b"queue;dur=10, handoff;dur=8.5, decode;dur=1", b"queue;dur=30, decode;dur=3"])

    async def script(body):
        yield text(finish="length")
        yield b": server-timing %b\n\n" % next(timings)

    with scripted() as server:
        other = run(server.url, num_prompts=2, json=str(tmp_path / "other.json"))[1].summary
    assert (other.phases, other.handed_off_share) == ({}, None)
    with scripted(script) as server:
        phases = run(server.url, num_prompts=2, compare=(str(tmp_path / "other.json"),))[
            1
        ].summary.phases
    means = {"preparing": 0, "queue": 0.02, "prefill": 0, "handoff": 0.00425, "decode": 0.002}
    assert {name: each.mean for name, each in phases.items()} == pytest.approx(means)
    assert re.search(r"In the server: queue, mean +20 ms +-", capsys.readouterr().out)


def test_a_workload_with_nothing_shared_finds_no_cache_when_run_twice(run):
    with scripted(caching_script()) as server:
        shares = [run(server.url, num_prompts=20)[1].summary.cached_share for _ in range(2)]
    assert max(shares) < 0.001


@pytest.mark.parametrize(("history", "reused"), [("kept", 330), ("rewritten", 296)])
def test_a_second_turn_shares_what_its_kind_of_history_keeps(run, history, reused):
    shape = {"prefix_tokens": 200, "input_tokens": "100", "output_tokens": "30", "turns": "2"}
    with scripted(caching_script()) as server:
        summary = run(server.url, num_prompts=4, concurrency=1, history=history, **shape)[1].summary
    assert summary.prompt_tokens == 2 * (300 + 430)
    assert summary.cached_share * summary.prompt_tokens == pytest.approx(200 + 2 * reused, abs=2)


def test_the_first_token_is_not_the_role_chunk_and_tpot_counts_tokens(run):
    async def script(body):
        yield delta(role="assistant", content="")
        yield 0.3
        yield delta(reasoning_content="hm")
        for _ in range(5):
            yield 0.2
            yield delta(content="four tokens at once")
        yield 0.6
        yield delta(finish="length")
        yield usage(21)

    with scripted(script) as server:
        summary = run(server.url, endpoint="chat", num_prompts=3, output_tokens="21")[1].summary
    assert 0.3 <= summary.ttft.p50 < 0.5
    assert 0.04 < summary.tpot.p50 < 0.075
    assert 0.15 < summary.gap.p50 < 0.3
    assert summary.e2e.p50 >= 1.9
    assert summary.output_tokens == 63
    assert summary.cached_share is None


BROKEN = {
    "error event: engine died": [text(), {"error": {"message": "engine died"}}],
    "the stream ended early (finish_reason: none)": [text(), text()],
    "the stream ended early (finish_reason: abort)": [text(), text(finish="abort"), usage(4)],
    "the reply ended early despite": [text(finish="stop"), usage(1)],
    "the stream had no token": [delta(role="assistant"), delta(finish="stop"), usage(4)],
    "the connection failed": [text(), "cut"],
    "no completion chunk": [text(), {"choices": 5}],
    "HTTP 429: too busy": [429],
    "no complete reply within --timeout": [text(), 30.0],
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_stream_is_a_failure_and_counts_against_goodput(run, cause):
    async def script(body):
        broken = len(server.bodies) == 2
        for item in BROKEN[cause] if broken else [text(finish="length"), usage(4)]:
            yield item

    with scripted(script) as server:
        flags = {"num_prompts": 4, "concurrency": 1, "output_tokens": "4", "timeout": 2}
        status, result = run(server.url, slo="ttft_p99<60s", **flags)
    summary = result.summary
    ((error, count),) = summary.errors.items()
    assert cause in error
    assert (status, count, summary.failed, summary.output_tokens) == (1, 1, 1, 12)
    assert summary.goodput * summary.seconds == pytest.approx(3)


def test_a_generator_that_falls_behind_counts_from_the_planned_time_and_says_so(run, monkeypatch):
    body = Generator._body
    monkeypatch.setattr(Generator, "_body", lambda *args: time.sleep(0.1) or body(*args))
    with scripted() as server:
        result = run(server.url, num_prompts=10, request_rate=1000)[1]
    assert result.summary.lag.max > 0.9
    assert result.summary.ttft.max > result.summary.lag.max
    assert "fell behind" in result.notes[0]


def test_an_open_loop_does_not_wait_for_replies_and_a_closed_one_does(run):
    async def script(body):
        await asyncio.wait_for(released.wait(), 60)
        async for event in prompt_reply(body):
            yield event

    async def counting(body):
        if server.streams == wanted:
            released.set()
        async for event in script(body):
            yield event

    for wanted, flags in ((300, {"request_rate": 3000}), (5, {"concurrency": 5})):
        released = asyncio.Event()
        with scripted(counting) as server:
            status, _ = run(server.url, num_prompts=300, input_tokens="4", **flags)
        assert (status, server.most_streams, len(server.bodies)) == (0, wanted, 300)


def test_a_server_without_usage_is_counted_by_chunks_with_a_note(run):
    async def script(body):
        for finish in (None, None, "length"):
            yield text(finish=finish)

    with scripted(script) as server:
        result = run(server.url, num_prompts=2, extensions=False)[1]
    assert result.summary.output_tokens == 6
    assert any("no usage" in note for note in result.notes)
    assert "ignore_eos" not in server.bodies[0]


def test_real_prompts_go_to_their_routes_once_each_with_a_new_salt_on_every_run(run, tmp_path):
    rows = [{"prompt": "Hi", "max_tokens": 3}, {"messages": [{"role": "user", "content": "Yo"}]}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with scripted() as server:
        for _ in range(2):
            run(server.url, prompts=str(path), concurrency=1, num_prompts=50, api_key="k")
    first, second, again, _ = server.bodies
    assert (first["prompt"], first["max_tokens"]) == ("Hi", 3)
    assert second["messages"] == rows[1]["messages"]
    assert first["cache_salt"] == second["cache_salt"] != again["cache_salt"]
    assert server.keys == {"Bearer k"}


def test_a_sweep_finds_the_rate_at_which_a_server_begins_to_refuse(run, monkeypatch, tmp_path):
    rates, send = [], Generator.run
    monkeypatch.setattr(Generator, "run", lambda g: rates.append(g._workload.rate) or send(g))

    async def script(body):
        for event in [429] if rates[-1] > 700 else [text(finish="length"), usage(128)]:
            yield event

    with scripted(script) as server:
        flags = {"request_rate": 100, "num_prompts": 5, "html": str(tmp_path / "sweep.html")}
        status, best = run(server.url, sweep=True, slo="e2e_p99<60s", **flags)
    assert status == 0
    assert 700 / 1.05 <= run.report.sweeps[0].best_rate == best.summary.offered_rate <= 700
    assert "The highest rate that held" in (tmp_path / "sweep.html").read_text()


def test_a_page_compares_saved_runs_escapes_their_names_and_loads_nothing(run, tmp_path):
    one, two, page = (str(tmp_path / name) for name in ("one.json", "two.json", "both.html"))
    with scripted() as server:
        run(server.url, num_prompts=5, json=one, name="<script>[red]old")
        run(server.url, num_prompts=5, json=two, name="new")
    wanted = RunOptions(compare=(one,), html=page)
    assert loadtest(ServerOptions(url=two), WorkloadOptions(), wanted) == 0
    html = (tmp_path / "both.html").read_text()
    assert "&lt;script&gt;[red]old" in html
    assert '<g class="run0">' in html
    assert '<g class="run1">' in html
    assert not any(loader in html for loader in ("<script", "src=", 'href="http', "@import"))

    newer = json.loads((tmp_path / "one.json").read_text()) | {"version": 2}
    (tmp_path / "one.json").write_bytes(msgspec.json.encode(newer))
    with pytest.raises(SetupError, match="has version 2, and this Baton reads version 1"):
        loadtest(ServerOptions(url=two), WorkloadOptions(), wanted)


def test_mistakes_are_found_before_any_request_is_sent(run, tmp_path):
    (trace := tmp_path / "t.jsonl").write_text('{"timestamp":0,"input_length":5,"output_length":1}')
    mistakes = {
        "Cannot write": {"json": str(tmp_path / "missing" / "run.json")},
        "would overwrite": {"trace": str(trace), "json": str(trace)},
        "is not understood": {"slo": "ttft_p99<500"},
        "do not go together": {"request_rate": 1, "concurrency": 1},
        "needs an --slo": {"sweep": True},
        "is not JSON": {"extra_body": "{temperature: 1}"},
        "neither a file nor": {"scenario": "chta"},
    }
    with scripted() as server:
        for message, flags in mistakes.items():
            with pytest.raises(SetupError, match=message):
                run(server.url, **flags)
    assert not server.bodies
    with pytest.raises(SetupError, match="Cannot reach"):
        run(f"127.0.0.1:{free_port()}")


def test_the_command_exits_with_1_on_a_miss_and_0_otherwise():
    with scripted() as server:
        flags = ["loadtest", f"{server.url}/v1/", "--scenario", "smoke", "--slo"]
        held, missed = baton(*flags, "ttft_p99<60s"), baton(*flags, "ttft_p99<1us")
    assert (held.returncode, missed.returncode) == (0, 1)
    assert "MISSED ttft_p99<1us" in missed.stdout


def test_an_interrupted_run_still_writes_what_it_has(tmp_path):
    async def script(body):
        yield 0.0 if len(server.bodies) <= 3 else 60.0
        async for event in prompt_reply(body):
            yield event

    with scripted(script) as server:
        flags = ["--concurrency", 1, "--json", tmp_path / "run.json"]
        with Process([*BATON, "loadtest", server.url, *flags]) as process:
            wait_until(lambda: len(server.bodies) == 4, timeout=120)
            process.signal(signal.SIGINT)
            assert process.wait() == 130
    assert read_report(tmp_path / "run.json").runs[0].summary.requests == 3
