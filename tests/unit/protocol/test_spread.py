"""The tree in which hosts pass a value on, under any order of events."""

import random
from collections import Counter

import pytest

from mpirpc._protocol.spread import Spread


def simulate(hosts, ranks_per_host, seed, losses=0, failures=0):
    """Return each host's sends to other hosts, and each host's imports."""
    chance = random.Random(seed)
    host_of = {rank: f"h{rank // ranks_per_host}" for rank in range(hosts * ranks_per_host)}
    spread, holders, lost, failed = Spread(0, "h0"), {0}, set(), set()
    sends, imports = Counter(), Counter()
    events = [("ask", rank) for rank in host_of if rank]
    events += [("lose", rank) for rank in chance.sample(range(1, len(host_of)), losses)]
    doomed = set(chance.sample(range(1, len(host_of)), failures))
    while events:
        at = chance.randrange(len(events))
        events[at], events[-1] = events[-1], events[at]
        kind, rank, *source = events.pop()
        moves = []
        if kind == "lose":
            lost.add(rank)
        elif kind == "ask":
            moves = spread.ask(rank, host_of[rank]) + spread.ask(rank, host_of[rank])
        elif rank in lost or rank in doomed:
            failed.add(rank)
            moves = spread.drop(rank)
        elif source[0] in lost:
            moves = spread.drop(source[0]) + spread.drop(rank) + spread.ask(rank, host_of[rank])
        else:
            assert rank not in holders
            is_import = host_of[rank] != host_of[source[0]]
            holders.add(rank)
            sends[host_of[source[0]]] += is_import
            imports[host_of[rank]] += is_import
            moves = spread.arrive(rank)
        assert all(move.source in holders for move in moves)
        events += [("move", *move) for move in moves]
    assert holders | failed == set(host_of), "a rank waits for ever"
    return sends, imports


@pytest.mark.parametrize("seed", range(3))
def test_no_host_of_1024_sends_more_than_four_times(seed):
    sends, imports = simulate(1024, 4, seed)
    assert max(sends.values()) == 4
    assert +imports == {f"h{host}": 1 for host in range(1, 1024)}


def test_hosts_that_ask_at_once_get_it_in_five_rounds():
    spread, rounds = Spread(0, "0"), 0
    moves = [move for rank in range(1, 1024) for move in spread.ask(rank, str(rank))]
    while moves:
        moves, rounds = [it for move in moves for it in spread.arrive(move.rank)], rounds + 1
    assert rounds == 5


@pytest.mark.parametrize(("hosts", "each"), [(12, 1), (8, 3), (1, 8)])
def test_every_rank_gets_the_value_or_fails_whoever_is_lost(hosts, each):
    for seed in range(300):
        simulate(hosts, each, seed, losses=seed % (hosts * each), failures=seed % 4)
