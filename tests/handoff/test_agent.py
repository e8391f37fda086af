from baton.handoff.agent import adjacent_runs


def test_pages_travel_as_one_piece_only_where_both_sides_are_adjacent():
    pairs = [(1, 7), (2, 8), (3, 9), (4, 11), (6, 12), (7, 13), (5, 14)]
    assert adjacent_runs(pairs) == [(1, 7, 3), (4, 11, 1), (6, 12, 2), (5, 14, 1)]
