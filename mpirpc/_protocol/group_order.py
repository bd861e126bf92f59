"""Puts the calls of an actor group into one order, on which all of its members agree.

A *driver* is a worker that calls the group. While the group's maker is its only driver, the order
of arrival is enough, since messages between two workers keep their order. The calls of two drivers
can arrive in a different order at each member, so the members vote on each call:

    driver                          member
       | ---- CALL, with a Ticket ----> |   holds the call, and proposes a time after all it knows
       | <--- VOTE -------------------- |
       | ---- VERDICT ----------------> |   the latest of the proposed times
                                            queues its held calls in the order of those times

This is Skeen's algorithm, and the times are logical. The obvious alternative is one worker that
numbers all calls, but the group would then not outlive that worker. A vote also lets one member
refuse a call for all of them, as it does when it has had no memory for the arguments.

A member votes when a call arrives, and not when its turn comes, so a busy member delays no other.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# The reasons to run a call on no member.
NO_MEMORY = 1  # a member had no memory for the arguments
OUT_OF_STEP = 2  # the maker was lost before its earlier calls had reached a member
DRIVER_LOST = 3  # the call's driver was lost before it had sent a verdict

Refusal = tuple[int, int]  # the reason, and the worker that it is about
Verdict = tuple[int, Refusal | None]  # a call's time, and why it must not run; a vote is the same


class Ticket(NamedTuple):
    """What a call carries if the members are to vote on it."""

    number: int  # counts its driver's calls that have a ticket
    maker: int  # the worker that made the group
    # The maker's calls to this member from before the group had a second driver. They all go first.
    # This is 0 if the call is itself one of them.
    early_calls: int


@dataclass
class _Election:
    number: int
    members: Mapping[Hashable, int]  # the worker of each member
    missing: Counter[int]  # the votes still to come, by worker
    time: int = 0
    refusal: Refusal | None = None


Announcement = tuple[int, set[int], Verdict]  # a ticket's number, the workers to tell, the verdict


class Tally:
    """A driver's count of the votes on its calls.

    A call gets its verdict only after the earlier calls to each of its members, and a later time
    than those. So the agreed order keeps the order in which this driver has sent its calls.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._time = 0  # of the latest verdict
        self._open: dict[int, _Election] = {}
        self._queues: dict[Hashable, deque[_Election]] = {}  # the open ones of each member

    def open(self, members: Mapping[Hashable, int]) -> int:
        """Begin a vote among these members, given with their workers. Return its number."""
        election = _Election(next(self._numbers), members, Counter(members.values()))
        if members:
            self._open[election.number] = election
        for member in members:
            self._queues.setdefault(member, deque()).append(election)
        return election.number

    def count(self, number: int, worker: int, vote: Verdict) -> list[Announcement]:
        """Count one member's vote, and return the verdicts that are now due."""
        election = self._open.get(number)
        if election is None or worker not in election.missing:  # the worker is lost
            return []
        election.time = max(election.time, vote[0])
        election.refusal = election.refusal or vote[1]
        election.missing[worker] -= 1
        if not election.missing[worker]:
            del election.missing[worker]
        return self._decide([election])

    def lose(self, worker: int) -> list[Announcement]:
        """Stop waiting for a worker's votes, and return the verdicts that are now due."""
        for election in self._open.values():
            election.missing.pop(worker, None)
        return self._decide([*self._open.values()])

    def _decide(self, candidates: list[_Election]) -> list[Announcement]:
        due = []
        for election in candidates:  # the list grows as the loop runs
            if election.missing or election.number not in self._open:
                continue
            if any(self._queues[member][0] is not election for member in election.members):
                continue
            del self._open[election.number]
            self._time = max(self._time + 1, election.time)
            workers = set(election.members.values())
            due.append((election.number, workers, (self._time, election.refusal)))
            following = {}
            for member in election.members:
                queue = self._queues[member]
                queue.popleft()
                if queue:
                    following[queue[0].number] = queue[0]
                else:
                    del self._queues[member]
            candidates += following.values()
        return due


@dataclass
class Held(Generic[T]):
    """A call that has arrived at a member, and is not in the actor's queue yet."""

    call: T
    driver: int
    is_for_group: bool  # otherwise it is for this member alone, and waits for its worker's others
    ticket: Ticket | None = None
    refusal: Refusal | None = None
    time: float = math.inf  # first the time that this member proposes, and then the agreed one
    is_decided: bool = False


class MemberOrder(Generic[T]):
    """The calls that one member holds until their place is agreed."""

    def __init__(self, worker: int, lost: Container[int]) -> None:
        self._worker, self._lost = worker, lost
        self._time = 0  # the latest that this member has proposed or heard of
        self._early_calls = 0  # how many of the maker's early calls have been released
        self._unvoted: list[Held[T]] = []
        self.held: dict[int, deque[Held[T]]] = {}  # by worker, in the order of arrival

    def add(self, held: Held[T]) -> None:
        self.held.setdefault(held.driver, deque()).append(held)
        if held.ticket is None:
            held.time, held.is_decided = 0, True
        else:
            self._unvoted.append(held)

    def decide(self, held: Held[T], verdict: Verdict) -> None:
        held.time, held.refusal = verdict
        held.is_decided = True
        self._time = max(self._time, verdict[0])

    def release(self) -> list[Held[T]]:
        """Take the calls that no other can come before any more, in their order.

        A verdict is never earlier than this member's proposal. So the call with the earliest time
        is next, as soon as that time is the agreed one.
        """
        released = []
        while self.held:
            queue = min(self.held.values(), key=lambda calls: (calls[0].time, calls[0].driver))
            if not queue[0].is_decided:
                break
            released.append(held := queue.popleft())
            if not queue:
                del self.held[held.driver]
            if held.is_for_group and (held.ticket is None or not held.ticket.early_calls):
                self._early_calls += 1
        return released

    def vote(self) -> list[Held[T]]:
        """Propose a time for each new call, and return those calls. Call this after `release`.

        A call gets no vote until the maker's early calls have been released, so it cannot pass one.
        """
        voted, waiting = [], []
        for held in self._unvoted:
            assert held.ticket is not None
            if held.is_decided:  # its driver is lost
                continue
            if self._early_calls < held.ticket.early_calls:
                if held.ticket.maker not in self._lost or held.ticket.maker in self.held:
                    waiting.append(held)
                    continue
                held.refusal = (OUT_OF_STEP, self._worker)
            held.time = self._time = self._time + 1
            voted.append(held)
        self._unvoted = waiting
        return voted
