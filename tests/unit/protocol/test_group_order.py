import itertools
from collections import Counter, defaultdict, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from mpirpc._protocol.group_order import (
    NO_MEMORY,
    OUT_OF_STEP,
    Held,
    MemberOrder,
    Tally,
    Ticket,
)

MAKER = 0


class Group:
    """Drivers and members, with a channel that keeps its order between each pair."""

    def __init__(self, size):
        self.tallies, self.channels = defaultdict(Tally), defaultdict(deque)
        self.members = [MemberOrder(at, lost=()) for at in range(size)]
        self.early_calls, self.undecided = Counter(), {}
        self.is_shared = False
        self.sent, self.ran = defaultdict(list), defaultdict(list)

    def call(self, driver, name, members, is_large, is_missing_at):
        is_for_group = len(members) > 1
        has_vote = is_for_group and (self.is_shared or is_large)
        number = self.tallies[driver].open({at: at for at in members}) if has_vote else None
        for at in members:
            early_calls = self.early_calls[at] if self.is_shared else 0
            held = Held(name, driver, is_for_group)
            if has_vote:
                held.ticket = Ticket(number, MAKER, early_calls)
                held.refusal = (NO_MEMORY, at) if at == is_missing_at else None
            self.early_calls[at] += is_for_group and not self.is_shared
            if not (has_vote and is_missing_at in members):
                self.sent[driver, at].append(name)
            self.channels["to", driver, at].append(held)

    def deliver(self, channel):
        (direction, driver, at), message = channel, self.channels[channel].popleft()
        member = self.members[at]
        if direction == "from":
            for number, workers, verdict in self.tallies[driver].count(message[0], at, message[1]):
                for worker in workers:
                    self.channels["to", driver, worker].append((number, verdict))
            return
        if isinstance(message, Held):
            member.add(message)
            if message.ticket:
                self.undecided[driver, message.ticket.number, at] = message
        else:
            member.decide(self.undecided.pop((driver, message[0], at)), message[1])
        self.ran[at] += [held.call for held in member.release() if held.refusal is None]
        for held in member.vote():
            vote = (held.time, held.refusal)
            self.channels["from", held.driver, at].append((held.ticket.number, vote))


@settings(max_examples=200)
@given(st.randoms(use_true_random=True), st.integers(2, 4), st.integers(0, 10))
def test_members_run_overlapping_calls_in_one_order_that_keeps_each_drivers(rng, size, shared_at):
    group, names, group_calls = Group(size), deque(range(30)), set()
    speeds = defaultdict(lambda: rng.choice([1, 1, 30]))
    while (busy := [it for it, queue in group.channels.items() if queue]) or names:
        if busy and (not names or rng.random() < 0.7):
            group.deliver(*rng.choices(busy, [speeds[it] for it in busy]))
            continue
        name = names.popleft()
        group.is_shared = name >= shared_at and len(group.early_calls) == size
        members = rng.sample(range(size), rng.randint(1, size) if name else size)
        driver = rng.randrange(3) if group.is_shared else MAKER
        group.call(driver, name, members, rng.random() < 0.3, rng.randrange(8 * size))
        group_calls |= {name} if len(members) > 1 else set()

    assert not any(member.held for member in group.members)
    for (_, at), sent in group.sent.items():
        assert [name for name in group.ran[at] if name in sent] == sent
    assert sum(map(len, group.ran.values())) == sum(map(len, group.sent.values()))
    # Collectives would meet: some call is always first on all the members that have it.
    queues = [deque(it for it in ran if it in group_calls) for ran in group.ran.values()]
    while firsts := {queue[0] for queue in queues if queue}:
        behind = {name for queue in queues for name in itertools.islice(queue, 1, None)}
        assert firsts - behind, "the members wait for each other"
        for queue in queues:
            if queue and queue[0] not in behind:
                queue.popleft()


def test_a_lost_members_vote_is_not_waited_for():
    tally = Tally()
    first, second = tally.open({"a": 1, "b": 2}), tally.open({"a": 1, "c": 3})
    assert tally.count(first, 1, (5, None)) == tally.count(second, 1, (6, None)) == []
    assert tally.count(second, 3, (1, None)) == []
    assert tally.lose(2) == [(first, {1, 2}, (5, None)), (second, {1, 3}, (6, None))]
    assert tally.count(first, 2, (9, None)) == []


def test_a_member_that_lacks_a_lost_makers_call_refuses_later_ones():
    member = MemberOrder(7, lost := set())
    member.add(held := Held("later", 1, True, Ticket(0, MAKER, early_calls=1)))
    assert member.release() == member.vote() == []
    lost.add(MAKER)
    assert member.vote() == [held] and held.refusal == (OUT_OF_STEP, 7)
