import pytest

from baton.protocol.messages import Claim
from baton_router.admission import has_room
from baton_router.tenants.account import Account, Excess
from baton_router.tenants.directory import Directory
from baton_router.tenants.keys_file import Tenant
from baton_router.tenants.peers import Peers


def account(**limits):
    return Account(Tenant(name="a", keys=(), **limits))


def test_tokens_come_back_evenly_and_none_are_saved_up():
    limited = account(tokens_per_minute=600)
    limited.spend(500, now=1000)
    assert limited.too_many_tokens(100, now=1000) is None
    assert limited.too_many_tokens(150, now=1000) == Excess("tokens_per_minute", 5)
    assert limited.too_many_tokens(150, now=1005) is None
    assert limited.too_many_tokens(601, now=9000) == Excess("tokens_per_minute", None)


def test_a_reply_that_ran_past_the_limit_is_paid_for_afterwards():
    limited = account(tokens_per_minute=600)
    limited.spend(1199, now=0)
    assert limited.too_many_tokens(1, now=0).wait_s == 60


def router():
    directory = Directory((), None)
    directory.accounts = {"a": account(tokens_per_minute=600, max_concurrent_requests=3)}
    return Peers(directory, None), directory.accounts["a"]


def test_routers_count_each_others_use_once():
    (one, here), (other, there) = router(), router()
    for spent in 0, 100, 0, 50:
        here.spend(10, now=0)
        there.spend(spent, now=0)
        one.take({"other": other.post(0, 0)}, now=0)
        other.take({"one": one.post(0, 0)}, now=0)
    assert here.used(0) == there.used(0) == 190


def test_a_router_that_was_out_of_touch_takes_the_bucket_and_not_the_history():
    (one, here), (other, there) = router(), router()
    one.take({"other": other.post(0, 0)}, now=0)
    there.running = 3
    one.take({"other": other.post(0, 0)}, now=0)
    assert here.too_many_requests()
    one.take({}, now=0)
    assert not here.too_many_requests()
    for minute in range(10):
        there.spend(400, now=60 * minute)
    one.take({"other": other.post(0, 540)}, now=540)
    assert here.used(540) == 400


HEAVY, LIGHT = Claim("heavy"), Claim("light")


@pytest.mark.parametrize(
    ("claim", "queued", "fits"),
    [
        (HEAVY, [HEAVY] * 100, False),
        (LIGHT, [HEAVY] * 100 + [LIGHT] * 49, True),
        (LIGHT, [HEAVY] * 100 + [LIGHT] * 50, False),
        (Claim("light", weight=3), [HEAVY] * 100 + [LIGHT] * 74, True),
        (Claim("heavy", priority=-1), [HEAVY] * 149, True),
        (Claim("heavy", priority=-1), [HEAVY] * 150, False),
        (Claim("light", priority=1), [HEAVY] * 100, False),
        (LIGHT, [Claim(str(number)) for number in range(200)], False),
    ],
)
def test_a_full_queue_refuses_those_who_would_wait_behind_all_of_it(claim, queued, fits):
    assert has_room(claim, queued, limit=100) == fits
