"""Every rank's schedule is played on sets of contributions, with messages in any order."""

import math
from collections import Counter, defaultdict, deque

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mpirpc._protocol.schedule import Schedule, Tree, owners, within_hosts

radices = st.integers(2, 9)
jobs = given(
    st.integers(1, 70),
    radices,
    st.lists(radices, max_size=2).map(tuple),
    st.randoms(use_true_random=True),
)
brief = settings(max_examples=60, deadline=None)


def play(rounds, held, random):
    """`held[rank][block]` counts the contributions in it. A send ends only when it is received."""
    left = [deque(each) for each in rounds]
    sending, receiving = defaultdict(dict), defaultdict(dict)
    while True:
        for rank, mine in enumerate(left):
            while mine and not (sending[rank] or receiving[rank]):
                sends, receives = mine.popleft()
                assert len(dict(sends)) == len(sends) and len(dict(receives)) == len(receives)
                sending[rank] = {peer: {b: held[rank][b] for b in blocks} for peer, blocks in sends}
                receiving[rank] = dict(receives)
        ready = [(s, r) for s, to in sending.items() for r in to if s in receiving[r]]
        if not ready:
            assert not any([*left, *sending.values(), *receiving.values()]), "a deadlock"
            return
        for sender, receiver in random.sample(ready, random.randint(1, len(ready))):
            message = sending[sender].pop(receiver)
            assert list(message) == list(receiving[receiver].pop(sender))
            for block, value in message.items():
                held[receiver][block] = held[receiver].get(block, Counter()) + value


def schedules(size, radix, first):
    return [Schedule(rank, size, radix, first) for rank in range(size)]


@brief
@jobs
def test_reduce_scatter_gives_each_owner_every_contribution_once(size, radix, first, random):
    everyone = schedules(size, radix, first)
    held = [{block: Counter([(rank, block)]) for block in range(size)} for rank in range(size)]
    play([each.reduce_scatter for each in everyone], held, random)
    for rank, each in enumerate(everyone):
        assert owners(size, radix, first)[each.block] == rank and list(each.kept[-1]) == [
            each.block
        ]
        assert held[rank][each.block] == Counter((other, each.block) for other in range(size))


@brief
@jobs
def test_all_gather_gives_every_rank_each_block_once(size, radix, first, random):
    everyone = schedules(size, radix, first)
    held = [{each.block: Counter([each.rank])} for each in everyone]
    play([each.all_gather for each in everyone], held, random)
    expected = {block: Counter([rank]) for block, rank in enumerate(owners(size, radix, first))}
    assert held == [expected] * size


@brief
@jobs
def test_gather_and_scatter_reach_any_root_and_every_rank(size, radix, first, random):
    everyone, root = schedules(size, radix, first), random.randrange(size)
    whole = {block: Counter([rank]) for block, rank in enumerate(owners(size, radix, first))}
    held = [{each.block: Counter([each.rank])} for each in everyone]
    play([each.gather(root) for each in everyone], held, random)
    assert held[root] == whole
    held = [dict(whole) if rank == root else {} for rank in range(size)]
    play([each.scatter(root) for each in everyone], held, random)
    assert [held[each.rank][each.block] for each in everyone] == [{r: 1} for r in range(size)]


@given(st.integers(2, 10**6), st.integers(2, 9), st.integers(0, 10**6))
@example(9, 8, 0)
@example(4097, 8, 0)
def test_a_ranks_messages_are_logarithmic_and_its_traffic_is_near_the_least(size, radix, rank):
    rounds = Schedule(rank % size, size, radix).reduce_scatter
    assert len(rounds) <= math.ceil(math.log(size, radix) - 1e-9)
    assert all(len(each.sends) < radix and len(each.receives) < 2 * radix for each in rounds)
    assert sum(len(blocks) for each in rounds for _, blocks in each.sends) == size - 1
    assert sum(len(blocks) for each in rounds for _, blocks in each.receives) < 3 * size


@brief
@given(st.integers(1, 70), radices, st.randoms(use_true_random=True))
def test_a_tree_moves_each_ranks_block_under_its_own_number(size, radix, random):
    everyone, root = [Tree(rank, size, radix) for rank in range(size)], random.randrange(size)
    held = [{rank: Counter([rank])} for rank in range(size)]
    play([each.gather(root) for each in everyone], held, random)
    assert held[root] == {rank: {rank: 1} for rank in range(size)}


def test_a_tree_enters_each_host_once():
    senders = [Tree(rank, 64, 2).scatter(21)[0].receives for rank in range(64)]
    assert sum(it[0].peer // 8 != rank // 8 for rank, it in enumerate(senders) if it) == 7


@pytest.mark.parametrize("each_has", [2, 4, 6, 12, 64])
def test_only_what_a_host_has_reduced_leaves_it(each_has):
    hosts = [rank // each_has for rank in range(5 * each_has)]
    first = within_hosts(hosts, 8)
    for rank, host in enumerate(hosts):
        rounds = Schedule(rank, len(hosts), 8, first).reduce_scatter
        assert sum(len(b) for it in rounds for peer, b in it.sends if hosts[peer] != host) == 4


@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 1, 0, 1], [0, 1, 1], [0, 0, 1, 2, 2]])
def test_hosts_with_no_regular_layout_change_nothing(hosts):
    assert within_hosts(hosts, 8) == ()
