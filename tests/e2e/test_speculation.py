"""Through real processes, a reply with drafts is the one that a server without them gives."""

import contextlib
import json
import signal
from itertools import cycle

import httpx
import pytest

from tests.chaos.cluster import metric
from tests.chaos.streams import KINDS, Stream, begin, prompt_of, run_all
from tests.support import deepseek_v4_forms, images
from tests.support.draft_heads import HEAD_FORMS, LOOKUP_FLAGS, MTP_FLAGS, add_head, store_head
from tests.support.faulty import Faults, start_faulty
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import free_port, route, wait_until

pytest.importorskip("nixl")

THOROUGH = pytest.mark.thorough
TWO_RANKS = "--tensor-parallel-size", 2
MIGRATIONS = 'baton_migrations_total{outcome="ok"}'


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    @contextlib.contextmanager
    def start(folder, *workers):
        """Each worker is a role, and then flags. The client also has `processes` and `faults`."""
        switches = tmp_path_factory.mktemp("faults")
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(start_faulty(role, folder, *flags, folder=switches))
                for role, *flags in workers
            ]
            flags = "--local-prefill-tokens", 0, "--tool-call-parser", "qwen3_xml"
            client = stack.enter_context(route(folder, processes, *flags))
            client.processes, client.faults = processes, Faults(switches)
            yield client
            client.assert_clean()

    return start


@pytest.fixture(scope="module")
def plain(fleet, qwen_head_folder):
    with fleet(qwen_head_folder, ["decode"]) as client:
        yield client


@pytest.fixture(scope="module")
def headed(fleet, qwen_head_folder):
    port = free_port()
    decode = "decode", *MTP_FLAGS, "--http-port", port
    with fleet(qwen_head_folder, ["prefill", *MTP_FLAGS], decode) as client:
        client.probes = f"http://127.0.0.1:{port}"
        yield client


def acceptance(client):
    """Of the workers that are left, once they have reported."""
    client.assert_clean()
    return client.total("accepted_tokens") / client.total("drafted_tokens")


def two_turns(client, folder, seed=0):
    """A handoff, and then a hit on all that the first turn computed."""
    first = client.complete(random_prompt(150, seed), 24)
    again = client.complete([*first.prompt, *first.tokens, 7], 24)
    assert first.prefill_id and client.total("received_bytes", "decode")
    assert again.cached_tokens >= len(first.prompt) - 1
    for reply in first, again:
        assert len(reply.tokens) == reply.usage["completion_tokens"] == 24
        assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)


def test_drafts_go_on_after_a_handoff_and_a_cache_hit_and_are_counted(headed, qwen_head_folder):
    two_turns(headed, qwen_head_folder)
    assert 0.2 < acceptance(headed) < 0.9
    (worker,) = headed.workers("decode")
    own = httpx.get(f"{headed.probes}/metrics", trust_env=False).text
    for name in "drafted_tokens", "accepted_tokens":
        assert metric(headed, f'baton_fleet_{name}_total{{role="decode"}}') == worker[name]
        (line,) = [each for each in own.splitlines() if each.startswith(f"baton_engine_{name}_t")]
        assert float(line.split()[-1]) == worker[name]


def test_a_stop_string_ends_the_reply_at_its_own_token_among_accepted_drafts(headed, plain):
    prompt = random_prompt(20, 5)
    text = plain.complete(prompt, 24).text
    for start in range(8, 32, 4):
        stop = text[start : start + 4]
        ours, theirs = (each.complete(prompt, 24, stop=[stop]) for each in (headed, plain))
        assert (ours.text, ours.finish) == (text[: text.index(stop)], "stop")
        assert ours.tokens == theirs.tokens and len(ours.logprobs) == len(theirs.logprobs)
        assert ours.usage["completion_tokens"] == len(theirs.tokens)


@THOROUGH
def test_a_call_that_comes_several_tokens_at_a_time_is_streamed_whole(
    fleet, plain, qwen_head_folder
):
    """The prompt has the call that the grammar forces, so that lookup drafts it."""
    city = "Llanfair Pwllgwyngyll </function> é"
    schema = {"type": "object", "properties": {"city": {"const": city}}, "required": ["city"]}
    call = f"<tool_call>\n<function=go>\n<parameter=city>\n{city}\n</parameter>\n</function>\n"
    body = {
        "messages": [{"role": "user", "content": f"{call}</tool_call>"}],
        "tools": [{"type": "function", "function": {"name": "go", "parameters": schema}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "return_token_ids": True,
    }
    expected = plain.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    with fleet(qwen_head_folder, ["decode", *LOOKUP_FLAGS]) as client:
        with client.faults.on("slow_steps"):  # so that the router joins no chunks
            lines = client.http.post("/v1/chat/completions", json=body | {"stream": True}).text
        assert acceptance(client) > 0.5
    events = [json.loads(line[6:]) for line in lines.splitlines() if line.startswith("data: {")]
    choices = [choice for event in events for choice in event["choices"]]
    chunks = [choice.get("token_ids") or [] for choice in choices]
    assert max(map(len, chunks)) == 8
    assert [token for chunk in chunks for token in chunk] == expected["choices"][0]["token_ids"]
    parts = [part["function"] for each in choices for part in each["delta"].get("tool_calls", ())]
    assert [part["name"] for part in parts if part.get("name")] == ["go"]
    assert json.loads("".join(part.get("arguments", "") for part in parts)) == {"city": city}
    assert choices[-1]["finish_reason"] == "tool_calls"


@THOROUGH
@pytest.mark.parametrize("release", ["flash", "base"])
def test_deepseek_v4_as_published_drafts_after_a_handoff_from_two_ranks(fleet, tmp_path, release):
    source = deepseek_v4_forms.build_with_head(tmp_path)
    folder, twin = deepseek_v4_forms.write_published(source, tmp_path / release, release)
    with fleet(folder, ["prefill", *MTP_FLAGS, *TWO_RANKS], ["decode", *MTP_FLAGS]) as client:
        two_turns(client, twin)
        assert 0.1 < acceptance(client) < 0.95


@THOROUGH
@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)])
def test_the_heads_state_passes_between_any_numbers_of_ranks(
    fleet, headed, qwen_head_folder, ranks
):
    """A head with wrong state changes no reply, so it must accept what one rank accepts."""
    workers = [
        [role, *MTP_FLAGS, "--tensor-parallel-size", degree]
        for role, degree in zip(("prefill", "decode"), ranks, strict=True)
    ]
    headed.assert_clean()
    before = headed.total("accepted_tokens")
    two_turns(headed, qwen_head_folder, seed=ranks[0])
    headed.assert_clean()
    with fleet(qwen_head_folder, *workers) as client:
        two_turns(client, qwen_head_folder, seed=ranks[0])
        client.assert_clean()
        assert client.total("accepted_tokens") == headed.total("accepted_tokens") - before


@THOROUGH
@pytest.mark.parametrize("form", HEAD_FORMS)
def test_a_head_drafts_however_it_is_stored(fleet, qwen_moe_head_folder, tmp_path, form):
    folder, twin = store_head(form, qwen_moe_head_folder, tmp_path)
    with fleet(folder, ["prefill", *MTP_FLAGS], ["decode", *MTP_FLAGS]) as client:
        two_turns(client, twin)
        assert acceptance(client) > 0.2


@THOROUGH
@pytest.mark.parametrize("drafts", [MTP_FLAGS, LOOKUP_FLAGS], ids=["head", "lookup"])
def test_drafts_follow_an_image(fleet, tmp_path, drafts):
    folder = add_head(images.build_seeing_qwen(tmp_path, tie_word_embeddings=False))
    image, flags = images.noise(40, 24), [*drafts, "--max-num-batched-tokens", 50]
    with fleet(folder, ["prefill", *flags], ["decode", *flags]) as client:
        loop = {"logit_bias": {500: 6}} if drafts is LOOKUP_FLAGS else {}
        response = images.ask(client, images.part(images.saved(image)), max_tokens=40, **loop)
        assert response.headers["x-baton-prefill"] and acceptance(client) > 0.2
    assert images.errors(folder, response, [image]).abs().max() < 1e-3


def streams_of(client):
    kinds = zip(range(9), cycle(KINDS.values()))
    return [Stream(client, prompt_of(70, seed), 128, **kind) for seed, kind in kinds]


@pytest.fixture(scope="module")
def undisturbed(plain):
    return run_all(streams_of(plain))


def interrupt(client, number):
    """Send the first worker a signal while streams run. Returns them, and how many it had."""
    victim = client.processes[0]
    (name,) = [worker["id"] for worker in client.workers() if worker["pid"] == victim.pid]
    with client.faults.on("slow_steps"):
        streams = begin(streams_of(client))
        if "--speculative-config" in victim.popen.args:
            wait_until(
                lambda: any(w["accepted_tokens"] for w in client.workers() if w["id"] == name)
            )
        victim.signal(number)
        assert victim.wait() in (0, -signal.SIGKILL)
    count = sum(stream.headers["x-baton-decode"] == name for stream in streams)
    assert count
    wait_until(lambda: len(client.workers()) == 1)
    return [stream.result() for stream in streams], count


@THOROUGH
@pytest.mark.parametrize(
    ("leaving", "staying"),
    [
        (MTP_FLAGS, MTP_FLAGS + TWO_RANKS),
        (MTP_FLAGS + TWO_RANKS, MTP_FLAGS),
        (LOOKUP_FLAGS, LOOKUP_FLAGS),
        (LOOKUP_FLAGS, ()),
        ((), LOOKUP_FLAGS),
    ],
    ids=["to two ranks", "from two ranks", "lookup", "from lookup", "to lookup"],
)
def test_a_drain_moves_streams_with_their_state(
    fleet, qwen_head_folder, undisturbed, leaving, staying
):
    with fleet(qwen_head_folder, ["decode", *leaving], ["decode", *staying]) as client:
        replies, moved = interrupt(client, signal.SIGTERM)
        assert replies == undisturbed
        assert metric(client, MIGRATIONS) == moved
        assert client.total("prefilled_tokens") == 70 * (len(replies) - moved)
        assert metric(client, 'baton_fleet_accepted_tokens_total{role="decode"}')


@THOROUGH
@pytest.mark.parametrize("drafts", [MTP_FLAGS, LOOKUP_FLAGS], ids=["head", "lookup"])
def test_streams_outlive_a_crash(fleet, qwen_head_folder, undisturbed, drafts):
    with fleet(qwen_head_folder, ["decode", *drafts], ["decode", *drafts]) as client:
        replies, lost = interrupt(client, signal.SIGKILL)
        assert replies == undisturbed and acceptance(client)
        assert metric(client, 'baton_resumes_total{cause="lost_worker"}') == lost


@THOROUGH
@pytest.mark.parametrize(("leaving", "staying"), [(MTP_FLAGS, ()), ((), MTP_FLAGS)])
def test_a_stream_but_no_state_passes_between_a_worker_with_a_head_and_one_without(
    fleet, qwen_head_folder, undisturbed, leaving, staying
):
    """With no peer of its own kind, a draining worker keeps its streams until its time is up."""
    hurried = "decode", *leaving, "--drain-timeout", 0.3
    with fleet(qwen_head_folder, hurried, ["decode", *staying]) as client:
        replies, moved = interrupt(client, signal.SIGTERM)
        assert replies == undisturbed
        assert metric(client, 'baton_resumes_total{cause="draining"}') == moved
        assert not client.total("received_bytes")
        assert not metric(client, 'baton_migrations_total{outcome="failed"}')


@THOROUGH
def test_a_prefill_worker_without_the_head_gets_no_prompt_for_one_with_it(fleet, qwen_head_folder):
    with fleet(qwen_head_folder, ["prefill"], ["decode", *MTP_FLAGS]) as client:
        reply = client.complete(random_prompt(150), 12)
        assert_matches(qwen_head_folder, reply.prompt, reply.tokens, reply.logprobs)
        assert not reply.prefill_id and not client.total("prefilled_tokens", "prefill")
        assert client.workers("prefill")[0]["unused_reason"]
        client.process.wait_for_output("draft_head")


@THOROUGH
@pytest.mark.parametrize("drafts", [MTP_FLAGS, LOOKUP_FLAGS], ids=["head", "lookup"])
def test_preempted_streams_go_on_exactly(fleet, qwen_head_folder, undisturbed, drafts):
    """Each is admitted with two pages and ends with four."""
    small = "decode", *drafts, "--kv-cache-tokens", 14 * 64
    with fleet(qwen_head_folder, small) as client:
        assert run_all(streams_of(client)) == undisturbed
        assert acceptance(client) and client.total("preemptions")
