import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.layers.attention import attention_layout
from baton.options import EngineOptions
from baton.parallel.rank import Part, Rank, channels, grouped


def ranks(*shares, block=1):
    return Rank(0, len(shares), shares, block).all()


@pytest.mark.parametrize(
    ("shares", "heads", "groups", "expected"),
    [
        ((1, 1, 1), 32, 32, [10, 11, 11]),
        ((1, 1, 1), 32, 8, [8, 12, 12]),
        ((2, 1, 1), 32, 8, [16, 8, 8]),
        ((2, 1, 1), 16, 2, [8, 4, 4]),
        ((1, 1, 1), 64, 1, [21, 21, 22]),
        ((2.4, 1, 1), 48, 16, [27, 9, 12]),
        ((1, 20), 8, 2, [0, 8]),
    ],
)
def test_heads_follow_the_shares(shares, heads, groups, expected):
    part, _ = grouped(Part(heads, 128), Part(groups, 128))
    assert [rank.count(part) for rank in ranks(*shares)] == expected


@pytest.mark.parametrize(
    ("shares", "block", "part", "expected"),
    [
        ((1, 1, 1), 1, channels(17408), [5760, 5760, 5888]),
        ((1, 1, 1), 1, channels(512), [160, 176, 176]),
        ((1, 1, 1), 128, channels(512), [128, 128, 256]),
        ((1, 1, 1, 1), 128, channels(768), [192] * 4),
        ((1, 1, 1, 1), 128, channels(1856), [384, 512, 512, 448]),
        ((1, 1, 1), 128, grouped(Part(64, 64), Part(1))[0], [20, 22, 22]),
        ((1, 1, 1), 128, grouped(Part(16, 64), Part(16))[0], [4, 6, 6]),
    ],
)
def test_unequal_cuts_fall_between_quantization_blocks(shares, block, part, expected):
    assert [rank.count(part) for rank in ranks(*shares, block=block)] == expected


@settings(max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([0.5, 1, 1, 2, 9]), min_size=1, max_size=8),
    st.integers(1, 9),
    st.integers(1, 8),
    st.sampled_from([1, 128]),
)
def test_each_head_is_on_one_rank_beside_its_group(shares, groups, size, block):
    heads, keys = grouped(Part(groups * size, 32), Part(groups, 32))
    worker = ranks(*shares, block=block)
    assert [head for rank in worker for head in rank.holds(heads)] == list(range(groups * size))
    for rank in worker:
        # As the kernels find a head's group.
        own, held = rank.holds(heads), rank.holds(keys)
        found = [held[nth // (len(own) // len(held))] for nth in range(len(own))]
        assert found == [head // size for head in own] and set(found) == set(held)


def test_degrees_that_the_last_release_ran_keep_their_heads():
    for degree, groups, size, block in itertools.product(*[range(1, 9)] * 3, (1, 128)):
        if not groups * size % degree and not (groups % degree and degree % groups):
            for part in grouped(Part(groups * size, 16), Part(groups, 16)):
                layout = attention_layout(part, "float32")
                found = layout.arrangement(Rank(0, degree, block=block))
                assert found == layout.implied_arrangement(degree)


@pytest.mark.parametrize("shares", ["", "2;1", "2,0", "1,-1", "1,nan", "1,inf", "2,1,", "2,1,1"])
def test_bad_shares_are_refused_by_name(shares):
    with pytest.raises(ValueError, match=f"--rank-shares {shares}"):
        EngineOptions(tensor_parallel_size=2, rank_shares=shares)
