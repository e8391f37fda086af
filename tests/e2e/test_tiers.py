"""Prefixes that come back from host memory and from disk, against `transformers`."""

import contextlib
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.cluster import metric
from tests.support.adapters import adapter_for
from tests.support.checkpoints import FAMILIES, build_qwen
from tests.support.faulty import start_faulty
from tests.support.images import ask, build_seeing_qwen, errors, noise, part, saved
from tests.support.reference import assert_matches, random_prompt
from tests.support.servers import baton, route, serve, wait_until
from tests.support.shares import rank_flags

CRAMPED = "--kv-cache-tokens", 512, "--state-slots", 4, "--kv-offloading-size", 0.1


def check(folder, reply, cached):
    assert_matches(folder, reply.prompt, reply.tokens, reply.logprobs)
    assert reply.cached_tokens == cached


def next_turn(reply):
    """A prompt, and how much of it the first reply has left in the cache."""
    prompt = [*reply.prompt, *reply.tokens, *random_prompt(10)]
    return prompt, len(reply.prompt) + len(reply.tokens) - 1


def crowd_out(client):
    """Afterwards the device has nothing that it had before."""
    client.complete(random_prompt(500, client.total("accepted_jobs")), 2)


def tier(client, name, field="loaded_tokens"):
    return sum(worker["tiers"][name][field] for worker in client.workers())


def prefix_files(disk):
    return list(disk.glob("*/prefixes/*"))


@contextlib.contextmanager
def fleet(folder, tmp_path, *flags):
    flags = *CRAMPED, "--disk-cache-dir", tmp_path / "disk", *flags
    with (
        start_faulty("decode", folder, *flags, folder=tmp_path / "faults") as worker,
        route(folder, [worker]) as client,
    ):
        client.worker, client.faults, client.disk = worker, worker.faults, tmp_path / "disk"
        yield client


def leave_on_disk(folder, tmp_path, count):
    """First turns that only the disk knows, from a worker that has stopped."""
    with fleet(folder, tmp_path) as client:
        replies = [client.complete(random_prompt(150, f"left {n}")) for n in range(count)]
        client.worker.signal(signal.SIGTERM)
        assert client.worker.wait() == 0
    return replies


@pytest.fixture(scope="module")
def restarted(shallow_folder, tmp_path_factory):
    """Tests share it in order, and the last empties it."""
    tmp_path = tmp_path_factory.mktemp("restarted")
    replies = leave_on_disk(shallow_folder, tmp_path, 3)
    with fleet(shallow_folder, tmp_path) as client:
        client.left = replies
        yield client
        client.assert_clean()


def test_after_a_restart_the_first_request_resumes_from_disk(restarted, shallow_folder):
    prompt, known = next_turn(restarted.left.pop())
    check(shallow_folder, restarted.complete(prompt), known)
    assert restarted.total("prefilled_tokens") == len(prompt) - known
    assert metric(restarted, 'baton_fleet_tier_loaded_tokens_total{tier="disk"}') == known
    assert restarted.complete(prompt, cache_salt="another").cached_tokens == 0


def test_an_evicted_prefix_resumes_from_host_memory_at_the_exact_token(restarted, shallow_folder):
    prompt, known = next_turn(restarted.complete(random_prompt(203, "host"), 21))
    crowd_out(restarted)
    before = tier(restarted, "host"), tier(restarted, "disk")
    check(shallow_folder, restarted.complete(prompt), known)
    assert (tier(restarted, "host"), tier(restarted, "disk")) == (before[0] + known, before[1])


def test_a_disk_that_hangs_costs_a_miss(restarted, shallow_folder):
    prompt, _ = next_turn(restarted.left.pop())
    before = tier(restarted, "disk")
    with restarted.faults.on("hold_reads"):
        check(shallow_folder, restarted.complete(prompt), 0)
    wait_until(lambda: tier(restarted, "disk") > before)  # until then no other read starts


def test_changed_files_cost_a_miss(restarted, shallow_folder):
    for path in restarted.disk.glob("*/pages/*"):
        with contextlib.suppress(FileNotFoundError):
            path.write_bytes(path.read_bytes()[:-4] + b"\x00\x00\x80\x7f")
    prompt, _ = next_turn(restarted.left.pop())
    check(shallow_folder, restarted.complete(prompt), 0)
    assert tier(restarted, "disk", "errors")


def test_serving_goes_on_with_a_full_disk_and_after_the_folder_is_deleted(
    restarted, shallow_folder
):
    with restarted.faults.on("full_disk"):
        check(shallow_folder, restarted.complete(random_prompt(90, "full")), 0)
        restarted.faults.wait_for("full_disk")
        shutil.rmtree(restarted.disk, ignore_errors=True)
    check(shallow_folder, restarted.complete(random_prompt(90, "deleted")), 0)
    wait_until(lambda: prefix_files(restarted.disk))


def test_a_reset_empties_every_tier(restarted, shallow_folder):
    prompt, _ = next_turn(restarted.complete(random_prompt(100, "reset")))
    wait_until(lambda: prefix_files(restarted.disk))
    relayed = {"x-forwarded-for": "192.0.2.1"}
    assert restarted.http.post("/reset_prefix_cache", headers=relayed).status_code == 403
    assert restarted.http.post("/reset_prefix_cache").json() == {"success": True}
    assert not list(restarted.disk.glob("*/*/*"))
    assert tier(restarted, "host", "used_bytes") == 0
    check(shallow_folder, restarted.complete(prompt), 0)


def through_both_tiers(folder, disk, flags, first, again):
    """`again` takes a client and what `first` returned, and has to hit."""
    flags = *CRAMPED, "--disk-cache-dir", disk, *flags
    with serve(folder, *flags) as client:
        earlier = [first(client, seed) for seed in range(2)]
        crowd_out(client)
        again(client, earlier[0])
        assert tier(client, "host") and not tier(client, "disk")
        client.assert_clean()
        client.process.signal(signal.SIGTERM)
        assert client.process.wait() == 0
    with serve(folder, *flags) as client:
        again(client, earlier[1])
        assert tier(client, "disk")
        client.assert_clean()


def converse_through_both_tiers(folder, disk, *flags, reference=None, **fields):
    def first(client, seed):
        return client.complete(random_prompt(171, seed), 19, **fields)

    def again(client, reply):
        prompt, known = next_turn(reply)
        check(reference or folder, client.complete(prompt, **fields), known)

    through_both_tiers(folder, disk, flags, first, again)


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_from_both_tiers(family, request, tmp_path):
    converse_through_both_tiers(request.getfixturevalue(f"{family}_folder"), tmp_path)


@pytest.mark.thorough
def test_two_ranks_with_an_adapter_and_a_salt_match_from_both_tiers(qwen_folder, tmp_path):
    adapter = adapter_for(qwen_folder)
    flags = "--tensor-parallel-size", 2, "--enable-lora", "--lora-modules", f"a={adapter.folder}"
    converse_through_both_tiers(
        qwen_folder, tmp_path, *flags, reference=adapter.merged, model="a", cache_salt="salt"
    )


@pytest.mark.thorough
def test_unequal_ranks_match_from_both_tiers_and_other_shares_find_no_files(tmp_path):
    """The first rank has some of each slot and nothing of the pages."""
    many_heads = {"linear_num_key_heads": 6, "linear_num_value_heads": 12, "num_hidden_layers": 2}
    folder, disk = build_qwen(tmp_path / "model", **many_heads), tmp_path / "disk"
    converse_through_both_tiers(folder, disk, *rank_flags("1,4"))
    with serve(folder, *CRAMPED, "--disk-cache-dir", disk, *rank_flags("4,1")) as client:
        check(folder, client.complete(random_prompt(171, 1) + [7] * 9), 0)
        assert not tier(client, "disk", "errors")


@pytest.mark.thorough
def test_a_split_fleet_with_a_draft_head_matches_from_both_tiers(qwen_head_folder, tmp_path):
    def first(client, seed):
        return client.complete(random_prompt(171, seed), 19)

    def again(client, reply):
        later = client.complete(next_turn(reply)[0], 12)
        assert_matches(qwen_head_folder, later.prompt, later.tokens, later.logprobs)
        assert later.cached_tokens >= 171 and later.prefill_id

    flags = "--prefill", 1, "--local-prefill-tokens", 0, "--speculative-config", '{"method": "mtp"}'
    through_both_tiers(qwen_head_folder, tmp_path, flags, first, again)


@pytest.mark.thorough
def test_fp8_pages_give_the_same_reply_from_both_tiers_as_from_the_device(qwen_folder, tmp_path):
    def first(client, seed):
        client.complete(random_prompt(171, seed), 1)
        return client.complete(random_prompt(171, seed))

    def again(client, warm):
        reply = client.complete(warm.prompt)
        assert (reply.tokens, reply.cached_tokens) == (warm.tokens, warm.cached_tokens)
        assert reply.logprobs == pytest.approx(warm.logprobs, abs=1e-5)

    through_both_tiers(qwen_folder, tmp_path, ["--kv-cache-dtype", "fp8"], first, again)


@pytest.mark.thorough
def test_a_prompt_with_an_image_matches_from_both_tiers(tmp_path):
    folder = build_seeing_qwen(tmp_path / "model", num_hidden_layers=2)

    def first(client, seed):
        image = noise(70, 130, seed)
        ask(client, part(saved(image)), "what is this? " * 10)
        return image

    def again(client, image):
        response = ask(client, part(saved(image)), "what is this? " * 10)
        assert errors(folder, response, [image]).abs().max() < 1e-3
        usage = response.json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16

    through_both_tiers(folder, tmp_path / "disk", [], first, again)


@pytest.mark.thorough
def test_a_clean_stop_waits_for_a_slow_disk_and_a_kill_in_mid_write_costs_a_miss(
    shallow_folder, tmp_path
):
    with fleet(shallow_folder, tmp_path) as client, client.faults.on("slow_disk"):
        kept = [client.complete(random_prompt(400, n), 2) for n in range(4)][-1]
        client.worker.signal(signal.SIGTERM)
        assert client.worker.wait() == 0
    cut_off = random_prompt(300, "cut off")
    with (
        fleet(shallow_folder, tmp_path) as client,
        client.faults.on("kill_in_write"),
        client.abandoned(client.body(cut_off)),
    ):
        assert client.worker.wait() == -signal.SIGKILL
    with fleet(shallow_folder, tmp_path) as client:
        prompt, known = next_turn(kept)
        check(shallow_folder, client.complete(prompt), known)
        check(shallow_folder, client.complete(cut_off), 0)


@pytest.mark.thorough
def test_other_weights_find_nothing_in_the_folder(shallow_folder, qwen_folder, tmp_path):
    (reply,) = leave_on_disk(shallow_folder, tmp_path, 1)
    with fleet(qwen_folder, tmp_path) as client:
        check(qwen_folder, client.complete(next_turn(reply)[0]), 0)


@pytest.mark.thorough
def test_four_times_as_many_agents_as_the_pages_hold_compute_nothing_twice(shallow_folder):
    def converse(seed):
        prompt, ideal = random_prompt(200, seed), 200
        for turn in range(4):
            reply = client.complete(prompt, 20)
            prompt = [*prompt, *reply.tokens, *random_prompt(30, f"{seed} {turn}")]
        assert_matches(shallow_folder, reply.prompt, reply.tokens, reply.logprobs)
        return ideal + 3 * 31

    flags = "--kv-cache-tokens", 1536, "--state-slots", 16, "--kv-offloading-size", 0.2
    with serve(shallow_folder, *flags) as client, ThreadPoolExecutor(16) as pool:
        ideal = sum(pool.map(converse, range(16)))
        client.assert_clean()
        print(f"computed {client.total('prefilled_tokens') / ideal:.3f} times the ideal")
        assert client.total("prefilled_tokens") <= 1.05 * ideal


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--kv-offloading-size", 100_000], "lower it"),
        (["--kv-offloading-size", 1e-6], "raise --kv-offloading-size"),
        (["--kv-offloading-size", 0, "--disk-cache-dir", "unused"], "above 0"),
        (["--kv-offloading-size", 1, "--no-enable-prefix-caching"], "leave out"),
        (["--disk-cache-dir", __file__], "cannot be used"),
    ],
)
def test_tiers_that_cannot_work_stop_the_start(shallow_folder, flags, advice):
    result = baton("decode", shallow_folder, "--kv-cache-tokens", 512, "--state-slots", 4, *flags)
    assert result.returncode and advice in result.stderr and "Traceback" not in result.stderr
