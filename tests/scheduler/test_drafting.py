"""Which tokens a lookup guesses, and how many drafts a step is given."""

import random

import pytest

from baton.protocol.messages import Job, Sampling
from baton.protocol.tokens import pack
from baton.scheduler.drafters import HeadDrafter, Lookup
from baton.scheduler.drafting import DraftCosts, Drafting
from baton.scheduler.sequence import Sequence
from baton.scheduler.step import MAX_STOP_TOKENS, Decode, Drafts


def sequence_of(tokens, max_tokens=1000, **sampling):
    sampling = Sampling(max_tokens=max_tokens, **sampling)
    job = Job(request="", attempt=0, tokens=pack(tokens), prompt_len=len(tokens), sampling=sampling)
    return Sequence(job, "")


def guess(tokens, most=3, lengths=(2, 8), in_flight=0):
    return Lookup(*lengths).offer(sequence_of(tokens), len(tokens) - 1 + in_flight, most).tokens


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        pytest.param([1, 2, 3, 4, 5, 9, 1, 2], (3, 4, 5), id="what followed"),
        pytest.param([1, 2, 3, 3, 3, 1, 2, 4, 4, 4, 1, 2], (4, 4, 4), id="the latest match"),
        pytest.param([7, 1, 2, 3, 3, 3, 1, 2, 4, 4, 7, 1, 2], (3, 3, 3), id="the longest match"),
        pytest.param([9, 1, 2, 1, 2], (1, 2, 1), id="a loop goes on"),
        pytest.param([1, 2, 3, 4, 2], (), id="too short a match"),
        pytest.param([2, 5, 6, 2, 2], (), id="no match wraps around the start"),
        pytest.param([1, 2, 3, -8, -8, 1, 2], (), id="an image is no draft"),
        pytest.param([1], (), id="one token"),
    ],
)
def test_a_lookup_guesses(tokens, expected):
    assert guess(tokens) == expected


def test_a_lookup_keeps_to_its_lengths():
    assert guess([1, 2, 3, 4, 2], lengths=(1, 8)) == (3, 4, 2)
    assert guess([1, 2, 3, 4, 1, 2], lengths=(3, 8)) == ()
    assert guess([7, 1, 2, 3, 3, 3, 1, 2, 4, 4, 7, 1, 2], lengths=(2, 2)) == (4, 4, 7)


def test_a_lookup_drafts_what_follows_the_token_in_flight():
    assert guess([1, 2, 3, 4, 5, 6, 9, 1, 2], in_flight=1) == (4, 5, 6)


@pytest.mark.parametrize(
    ("confirmed", "taken", "expected"),
    [
        pytest.param([10], 3, (15, 16, 17), id="all will be accepted"),
        pytest.param([10], 1, (13, 14, 15), id="the step took only one"),
        pytest.param([10, 11], 3, (13, 14, 15), id="they are out of step"),
        pytest.param([10, 24, 25], 3, (27, 28, 29), id="the copy has jumped"),
    ],
)
def test_a_lookup_skips_only_the_drafts_in_flight_that_it_still_believes(
    confirmed, taken, expected
):
    """Or one rejection would put every later guess out of step."""
    sequence, lookup = sequence_of([*range(40), *range(10)]), Lookup(2, 8)
    assert lookup.offer(sequence, len(sequence.tokens), 3).tokens == (11, 12, 13)
    sequence.tokens.extend(confirmed)
    assert lookup.offer(sequence, len(sequence.tokens) + taken, 3).tokens == expected


def test_a_lookup_follows_a_copy_through_an_edit():
    text, lookup = list(range(100, 140)), Lookup(2, 8)
    sequence, edited, right = sequence_of(text), [*text[:15], 7, 7, *text[20:]], []
    for token in edited:
        right.append(lookup.offer(sequence, len(sequence.tokens) - 1, 1).tokens == (token,))
        sequence.tokens.append(token)
    assert [at for at, each in enumerate(right) if not each] == [0, 1, 15, 16, 17, 18]


def policy(first=0.2, further=0.1, budget=1000, drafter=None):
    drafting = Drafting(drafter or HeadDrafter(), 3, budget)
    drafting.costs = DraftCosts((1,), (first,), (further,))
    return drafting


def run(drafting, chance, steps, rows=4):
    """Each step's drafts for its first row. `chance` may be a function of a draft's kind."""
    draw, counts = random.Random(0).random, []
    decodes = [Decode(sequence_of([row]), 0, 0) for row in range(rows)]
    for _ in range(steps):
        chosen = drafting.choose(decodes)
        for drafts in (each for each in chosen if each.length):
            own = chance(drafts.kind) if callable(chance) else chance
            right = [draw() < own for _ in range(drafts.length)]
            drafting.learn(drafts, [*right, False].index(False))
        counts.append(chosen[0].length)
    return counts


@pytest.mark.parametrize(
    ("chance", "further", "usual"), [(0.9, 0.1, 3), (0.5, 0.4, 1), (0, 0.1, 0)]
)
def test_a_step_gets_as_many_drafts_as_pay(chance, further, usual):
    assert run(policy(further=further), chance, 1000)[200:].count(usual) > 0.9 * 800


def test_drafts_that_failed_cost_little_and_are_tried_again():
    drafting = policy()
    failing = run(drafting, 0, 1000, rows=1)
    assert any(failing[500:])
    assert sum(0.1 + 0.1 * count for count in failing if count) < 0.05 * len(failing)
    assert run(drafting, 0.9, 300, rows=1)[200:] == [3] * 100


def test_drafts_that_take_longer_than_the_steps_they_save_are_not_made_however_good():
    assert not any(run(policy(first=1.5, further=1.1), 0.97, 200))


def test_a_large_batch_pays_its_own_price():
    drafting = policy()
    drafting.costs = DraftCosts((1, 64), (0.1, 0.9), (0.05, 0.9))
    assert run(drafting, 0.7, 100, rows=1)[-1] == 3
    assert run(drafting, 0.7, 100, rows=64)[50:].count(0) > 40


@pytest.mark.parametrize(("budget", "each"), [(12, 3), (11, 2), (4, 1), (3, 0)])
def test_a_step_keeps_to_its_budget(budget, each):
    assert set(run(policy(budget=budget), 1, 20)) == {each}


def test_drafts_of_a_bad_kind_leave_the_budget_to_a_good_one():
    class TwoKinds:
        def offer(self, sequence, position, most):
            return Drafts(most, kind="bad" if sequence.tokens[0] % 2 else "good")

    drafting = policy(budget=6, drafter=TwoKinds())
    assert run(drafting, {"good": 0.95, "bad": 0}.get, 300)[100:].count(3) > 190


def test_no_draft_passes_the_replys_length_or_a_stop_that_the_device_cannot_see():
    sequences = [sequence_of([5], left) for left in (1, 2, 3, 4, 5)]
    sequences += [sequence_of([5], stop_tokens=tuple(range(MAX_STOP_TOKENS + n))) for n in (0, 1)]
    chosen = policy(0, 0).choose([Decode(sequence, 0, 0) for sequence in sequences])
    assert [each.length for each in chosen] == [0, 1, 2, 3, 3, 3, 0]


def test_it_counts_what_was_drafted_and_accepted():
    drafting = policy()
    for length, accepted in (3, 3), (3, 1), (2, 0):
        drafting.learn(Drafts(length), accepted)
    assert (drafting.drafted, drafting.accepted) == (8, 4)
