"""RRef counts, with messages delivered in any order."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from mpirpc._protocol.ownership import Ownership

RANKS = 4


class World:
    """Knows for itself who can still reach each value."""

    def __init__(self):
        self.counts = [Ownership(rank) for rank in range(RANKS)]
        self.owners = []
        self.handles = []  # (rank, id) that users hold
        self.messages = []  # (kind, from, to, id)
        self.made = set()
        self.freed = Counter()

    def create(self, creator, owner):
        rref = len(self.owners)
        self.owners.append(owner)
        self.counts[creator].create(rref, owner)
        self.handles.append((creator, rref))
        self.messages.append(("create", creator, owner, rref))

    def pass_on(self, which, to):
        rank, rref = self.handles[which % len(self.handles)]
        self.counts[rank].lend(rref)
        self.messages.append(("copy", rank, to, rref))

    def drop(self, which):
        self.release(*self.handles.pop(which % len(self.handles)))

    def release(self, rank, rref):
        if self.counts[rank].release(rref):
            assert rank == self.owners[rref]
            if rref in self.made:  # else it was only a placeholder
                assert all(held != rref for _, held in self.handles), "freed while held"
                assert all(m[3] != rref for m in self.messages), "freed with a message in flight"
                self.freed[rref] += 1

    def flush(self, rank):
        for to, rrefs in self.counts[rank].take_releases().items():
            self.messages += [("release", rank, to, rref) for rref in rrefs]

    def deliver(self, which):
        message = kind, sender, rank, rref = self.messages[which % len(self.messages)]
        if kind == "release" and sender != rank and ("create", sender, rank, rref) in self.messages:
            return  # the channel keeps these two in order
        self.messages.remove(message)
        if kind == "create":
            if self.counts[rank].creation_arrived(rref, sender):
                self.made.add(rref)
            else:
                assert all(held != rref for _, held in self.handles), "unreachable, yet held"
                assert all(m[3] != rref for m in self.messages), "unreachable, yet in flight"
        elif kind == "copy":
            self.counts[rank].receive(rref, self.owners[rref], sender)
            self.handles.append((rank, rref))
        else:
            self.release(rank, rref)


@settings(max_examples=150)
@given(st.randoms(use_true_random=True), st.integers(1, 3))
def test_a_value_is_freed_once_and_only_when_nobody_can_reach_it(rng, values):
    world = World()
    for _ in range(values):
        world.create(rng.randrange(RANKS), rng.randrange(RANKS))
    copies = rng.randrange(25)
    while world.handles or world.messages or any(each.releases for each in world.counts):
        action, which = rng.choice(["pass", "pass", "drop", "flush", "deliver"]), rng.randrange(999)
        if action == "pass" and world.handles and copies:
            copies -= 1
            world.pass_on(which, rng.randrange(RANKS))
        elif action == "drop" and world.handles:
            world.drop(which)
        elif action == "flush":
            world.flush(which % RANKS)
        elif action == "deliver" and world.messages:
            world.deliver(which)
        for each in world.counts:
            each.check_invariants()
    assert world.freed == dict.fromkeys(world.made, 1)
    assert [(each.owned, each.held) for each in world.counts] == [(0, 0)] * RANKS


def test_many_copies_cost_one_release_to_the_parent_and_none_to_the_owner():
    counts = Ownership(2)
    counts.receive(7, owner=0, sender=1)
    for _ in range(5):
        counts.lend(7)
    assert (counts.owned, counts.held) == (0, 1)
    assert not any([counts.release(7) for _ in range(6)])  # noqa: C419
    assert counts.take_releases() == {1: [7]}
    assert counts.take_releases() == {}
