"""Ranks and workers in words."""

import pytest

from mpirpc._text import name_ranks, name_workers


@pytest.mark.parametrize(
    ("ranks", "most", "expected"),
    [
        ([3, 3], None, "rank 3"),
        ([1, 0], None, "ranks 0, 1"),
        ([9, 0, 2, 5, 6, 7, 8], None, "ranks 0, 2, 5-9"),
        (range(4096), 2, "ranks 0-4095"),
        ([0, 2], 2, "ranks 0, 2"),
        ([0, 1, 2, 4, 5, 7, 8, 9], 2, "ranks 0-2, 4 and 4 more"),
    ],
)
def test_ranks_are_sorted_joined_into_ranges_and_counted_past_a_limit(ranks, most, expected):
    assert name_ranks(ranks, most) == expected


def test_workers_are_named_with_their_ranks():
    names = {2: "trainer", 0: "ps", 1: "actor"}
    assert name_workers(names) == "trainer (rank 2), ps (rank 0), actor (rank 1)"
    assert name_workers(names, most=1) == "trainer (rank 2) and 2 more"
