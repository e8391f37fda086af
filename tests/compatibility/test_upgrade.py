"""A rolling upgrade from the release, and back: its routers and workers mixed with today's."""

import contextlib
import signal
import subprocess

import pytest

from tests.chaos.streams import Stream, begin, begin_on, prompt_of
from tests.compatibility.checkout import RELEASE, unpack
from tests.support.checkpoints import TOKEN_IDS
from tests.support.draft_heads import LOOKUP_FLAGS, MTP_FLAGS
from tests.support.faulty import Faults, start_faulty
from tests.support.reference import assert_matches
from tests.support.servers import route, start_redis, start_worker

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The environment that runs each."""
    try:
        return {"old": unpack(tmp_path_factory.mktemp("release")), "new": {}}
    except subprocess.CalledProcessError:
        pytest.skip(f"needs {RELEASE} in this clone's history")


def counted(client, name):
    lines = client.http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.mark.parametrize(
    ("family", "router", "leaving", "staying"),
    [
        ("qwen", "old", "old", "new"),
        ("qwen", "new", "new", "old"),
        ("granite", "old", "new", "old"),  # the Bamba here has biases, which the release refuses
        ("granite", "new", "old", "new"),
        ("llama", "new", "old", "new"),
    ],
)
def test_streams_cross_between_versions_by_handoff_and_by_drain(
    request, versions, family, router, leaving, staying, tmp_path
):
    folder = request.getfixturevalue(f"{family}_folder")
    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(start_redis())

        def start(role, version):
            # The release's routers must not take a tier's cache events for the device's.
            tiers = ["--disk-cache-dir", tmp_path] if version == "new" else []
            worker = start_worker(role, folder, "--redis", redis.url, *tiers, env=versions[version])
            return stack.enter_context(worker)

        # Every transfer is between two versions: from the prefill worker, and back to its kind.
        start("prefill", staying)
        drained = start("decode", leaving)
        flags = ["--redis", redis.url, "--local-prefill-tokens", 0]
        client = stack.enter_context(route(folder, [], *flags, env=versions[router]))
        client.process.wait_for(lambda: client.ready(2))
        reply = client.complete(prompt_of(300, seed=0))
        assert reply.prefill_id and client.total("received_bytes", "decode")
        assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)

        successor = start("decode", staying)
        successor.wait_for_output("is ready")
        client.process.wait_for(lambda: client.ready(3))
        first, *others = (worker["fingerprint"] for worker in client.workers())
        assert others == [first, first]

        (name,) = [worker["id"] for worker in client.workers() if worker["pid"] == drained.pid]
        streams = begin_on(name, lambda seed: Stream(client, prompt_of(100, 1 + seed), 1000))
        drained.signal(signal.SIGTERM)
        assert drained.wait() == 0
        for stream in streams:
            assert len(stream.result()) == 1000
            assert_matches(folder, stream.body["prompt"], stream.tokens)
        assert counted(client, 'baton_migrations_total{outcome="ok"}') >= 1
        assert counted(client, "baton_resumes_total") == 0
        client.assert_clean()


@pytest.mark.parametrize(
    ("drafts", "router", "leaving", "coming"),
    [
        pytest.param(MTP_FLAGS, "old", "old", "new", id="head"),
        pytest.param(MTP_FLAGS, "new", "new", "old", id="head, rolled back"),
        pytest.param(LOOKUP_FLAGS, "old", "new", "old", id="lookup, rolled back"),
    ],
)
def test_no_reply_changes_while_workers_that_draft_replace_the_releases_or_give_way_to_them(
    versions, qwen_head_folder, drafts, router, leaving, coming, tmp_path
):
    """State with a head's part passes neither way. Lookup keeps none, and pairs as before."""
    folder = qwen_head_folder
    with contextlib.ExitStack() as stack:
        redis = "--redis", stack.enter_context(start_redis()).url
        flags = *redis, "--local-prefill-tokens", 0
        client = stack.enter_context(route(folder, [], *flags, env=versions[router], wait=False))

        def start(role, version):
            if version == "old":
                return stack.enter_context(start_worker(role, folder, *redis, env=versions["old"]))
            return stack.enter_context(start_faulty(role, folder, *redis, *drafts, folder=tmp_path))

        def check_replies(seed):
            replies = client.complete_all([prompt_of(200, seed + each) for each in range(4)], 16)
            for reply in replies:
                assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)
            return replies

        drained = [start("decode", leaving), start("prefill", leaving)]
        start("prefill", coming)
        start("decode", coming)
        client.process.wait_for(lambda: client.ready(4))
        check_replies(10)

        (name,) = [each["id"] for each in client.workers() if each["pid"] == drained[0].pid]
        with Faults(tmp_path).on("slow_steps"):
            streams = begin_on(name, lambda seed: Stream(client, prompt_of(70, seed), 300))
            for worker in drained:
                worker.signal(signal.SIGTERM)
            client.process.wait_for(lambda: [each.popen.poll() for each in drained] == [0, 0])
        for stream in streams:
            assert len(stream.result()) == 300
            assert_matches(folder, stream.body["prompt"], stream.tokens)
        moved = counted(client, 'baton_migrations_total{outcome="ok"}')
        assert bool(moved) == (drafts is LOOKUP_FLAGS)
        assert all(reply.prefill_id for reply in check_replies(20))
        client.assert_clean()
        if router == "new":
            assert counted(client, "baton_fleet_accepted_tokens_total")
            assert not counted(client, "baton_resumes_total")


def test_a_worker_of_the_release_skips_no_new_field(versions, qwen_folder):
    opener, closer = TOKEN_IDS["<think>"], TOKEN_IDS["</think>"]
    body = {"prompt": [7, opener], "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    body |= {"logit_bias": {7: 100}, "thinking_token_budget": 3}
    with contextlib.ExitStack() as stack:
        redis = ["--redis", stack.enter_context(start_redis()).url]
        stack.enter_context(start_worker("decode", qwen_folder, *redis, env=versions["old"]))
        client = stack.enter_context(route(qwen_folder, [], *redis, "--no-worker-timeout", 0.5))
        client.process.wait_for(lambda: client.ready(1))

        def ask(**fields):
            reply = client.http.post("/v1/completions", json=body | fields).json()
            return (
                reply["error"]["message"] if "error" in reply else reply["choices"][0]["token_ids"]
            )

        assert "too old for bad_words" in ask(bad_words=["a"])
        assert "too old for thinking_budget" in ask()
        assert ask(logit_bias={closer: 100}) == [closer] * 8

        stack.enter_context(start_worker("decode", qwen_folder, *redis))
        client.process.wait_for(lambda: client.ready(2))
        assert [ask() for _ in range(4)] == [[7, 7, 7, closer, 7, 7, 7, 7]] * 4
        client.assert_clean()


def test_a_router_of_the_release_follows_a_switch_and_gets_no_other_models_worker(
    versions, qwen_folder
):
    with contextlib.ExitStack() as stack:
        redis = ["--redis", stack.enter_context(start_redis()).url]

        def start(*flags):
            return stack.enter_context(start_worker("decode", qwen_folder, *redis, *flags))

        start("--served-model-name", qwen_folder, "--serve-old-routers")
        start()
        start("--served-model-name", "second")
        flags = [*redis, "--local-prefill-tokens", 0]
        old = stack.enter_context(route(qwen_folder, [], *flags, env=versions["old"]))
        flags += ["--models", f"second={qwen_folder}/"]
        new = stack.enter_context(route(qwen_folder, [], *flags))
        new.process.wait_for(lambda: new.ready(3))
        old.process.wait_for_output("too old to tell models apart")
        old.process.wait_for(lambda: old.ready(2))
        assert len(old.workers()) == 2

        streams = begin([Stream(old, prompt_of(100, seed), 1000) for seed in range(4)])
        worker = streams[0].headers["x-baton-decode"]
        new.http.post(
            f"/admin/workers/{worker}/switch", json={"role": "prefill"}
        ).raise_for_status()
        for stream in streams:
            assert_matches(qwen_folder, stream.body["prompt"], stream.result())
        assert counted(old, 'baton_migrations_total{outcome="ok"}') >= 1
        assert counted(old, "baton_resumes_total") == counted(old, "baton_lost_workers_total") == 0
        assert old.complete(prompt_of(300, seed=9)).prefill_id == worker
