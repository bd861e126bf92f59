"""Which ranks share a line of a diagnosis."""

from mpirpc._mpi.health.diagnosis import render
from mpirpc._mpi.registry import Report, Wait
from mpirpc._protocol.status import ActorStatus, Running

RANKS = range(5)


def report(rank, waits=(), records=()):
    return Report(rank, False, None, None, list(waits), {}, {}, {(0, 0): list(records)})


def test_ranks_that_differ_only_in_how_long_share_the_line_of_the_longest():
    seconds = [1.0, 9.0, 12.5, 3.0, 0.0]
    waits = [Wait((0, 0), "a test", "recv", None, [7], each) for each in seconds]
    assert render({rank: report(rank, [waits[rank]]) for rank in RANKS}, {}) == (
        "each of ranks 0-4 waits for rank 7 in recv (a test) for 12.5 s"
    )

    actors = [ActorStatus("A", Running("driver", "f", each), 2) for each in seconds]
    text = render({rank: report(rank, records=[actors[rank]]) for rank in RANKS}, {})
    assert text == f"each of ranks 0-4 {actors[2]}"


def test_a_name_that_looks_like_a_duration_is_not_taken_for_one():
    records = [Running("driver", f"sleep for {rank} s", 1.0) for rank in RANKS]
    text = render({rank: report(rank, records=[records[rank]]) for rank in RANKS}, {})
    assert text.splitlines() == [f"rank {rank} {records[rank]}" for rank in RANKS]
