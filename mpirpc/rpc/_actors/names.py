"""The names of actors: who has one, and how `get_actor` finds it.

Only an actor's own worker knows for certain that the actor has a name. So a name is free as soon as
that worker forgets it, or is lost, and no message has to arrive first.

To spare others from asking every worker, each name has a *home*, the worker that its hash picks.
The home lists the workers that have claimed the name. That list is only a hint as to whom to ask.
If the home is lost, all workers are asked instead.

To claim a name, a worker notes the claim, adds it to the home's list, and then asks the workers
that were on the list before. Of two claims at once, at least the later sees the other. A claim that
sees a name in use fails. One that sees another claim withdraws, and tries again after a pause.

`_lock` guards `_own` and `_listed`. Only mpirpc's threads take it.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mpirpc._mpi.waiting import backoff
from mpirpc._protocol import wire
from mpirpc._protocol.status import WaitingForActor
from mpirpc.errors import DeadlineError, WorkerLostError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._handles.future import UNSET
from mpirpc.rpc._handles.rref import Address
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork

_LONGEST_PAUSE = 0.25  # between two looks for a name that no actor has yet
_PAUSE_AFTER_CLASH = 0.01
_SHORTEST_TIMEOUT = 1.0  # for one look, so that even a short timeout finds an actor that exists

_pauses = random.Random()  # the program may have seeded the shared one alike on every rank
_by_agent: dict[Agent, Names] = {}


class Claim(NamedTuple):
    name: str
    rank: int
    number: int


class Holder(NamedTuple):
    """What a worker says of one of its claims."""

    is_granted: bool
    actor: tuple[Address, str] | None = None  # once it is built: its address, and its class's name


class Names(BackgroundWork):
    def __init__(self, agent: Agent) -> None:
        self._agent, self._numbers, self._lock = agent, itertools.count(), threading.Lock()
        self._own: dict[str, dict[Claim, Holder]] = {}  # by name; this keeps named actors alive
        self._listed: dict[str, dict[Claim, None]] = {}  # for the names whose home is here
        self._looking: dict[int, tuple[str, float]] = {}  # by thread: the name, and since when

    @staticmethod
    def of(agent: Agent) -> Names:
        if (names := _by_agent.get(agent)) is None:
            agent.endpoint.background_work.add(names := _by_agent.setdefault(agent, Names(agent)))
        return names

    def claim(self, name: str) -> Claim:
        """Take a name for an actor of this worker. Raise ValueError if it is in use."""
        while True:
            claim = Claim(name, self._agent.endpoint.rank, next(self._numbers))
            with self._lock:
                self._own.setdefault(name, {})[claim] = Holder(is_granted=False)
            try:
                rival = next(self._holders(name, claim, UNSET), None)
            except BaseException:
                self.release(claim)
                raise
            if rival is None:
                self.update(claim, Holder(is_granted=True))
                return claim
            self.release(claim)
            rank, holder = rival
            if holder.is_granted:
                raise ValueError(
                    f"an actor on {self._agent.workers.label(rank)} has the name {name!r} already. "
                    "Use get_actor for that one, or close it first."
                )
            self._pause(_pauses.random() * _PAUSE_AFTER_CLASH)

    def update(self, claim: Claim, holder: Holder) -> None:
        """Change what this worker says of a claim, unless that has been released."""
        with self._lock:
            if claim in self._own.get(claim.name, ()):
                self._own[claim.name][claim] = holder

    def release(self, claim: Claim) -> None:
        if self._remove(self._own, claim) and not self._agent.lifetime.is_over:
            self._agent.caller.notify(self._home(claim.name), _unlist, (claim,))

    def _remove(self, table: dict[str, dict[Claim, Any]], claim: Claim) -> bool:
        with self._lock:
            if claim not in table.get(claim.name, ()):
                return False
            del table[claim.name][claim]
            if not table[claim.name]:
                del table[claim.name]
            return True

    def find(self, name: str, timeout: float) -> tuple[Address, str]:
        """Wait until an actor of this name has been built, and return it as `Holder.actor`."""
        seconds, began = self._agent.caller.seconds(timeout), time.monotonic()
        self._looking[threading.get_ident()] = name, began
        try:
            while True:
                for _, it in self._holders(name, None, seconds and max(seconds, _SHORTEST_TIMEOUT)):
                    if it.actor is not None:
                        return it.actor
                waited = time.monotonic() - began
                if seconds and waited >= seconds:
                    raise DeadlineError(
                        f"{self._agent.endpoint.label}: no actor has the name {name!r} after "
                        f"{seconds:g} s"
                    )
                self._pause(backoff(waited, _LONGEST_PAUSE))
        finally:
            self._looking.pop(threading.get_ident(), None)

    def _holders(
        self, name: str, new: Claim | None, timeout: float
    ) -> Iterator[tuple[int, Holder]]:
        """Yield each worker that has a claim to a name. A `new` claim is listed, and left out."""
        ranks: Sequence[int]
        try:
            ranks = self._call(self._home(name), _list_claims, (name, new), timeout)
        except WorkerLostError:
            ranks = range(len(self._agent.workers.all))
        for rank in ranks:
            holder = None
            with contextlib.suppress(WorkerLostError):
                holder = self._call(rank, _find_holder, (name, new), timeout)
            if holder is not None:
                yield rank, holder

    def _home(self, name: str) -> int:
        return zlib.crc32(name.encode(errors="replace")) % len(self._agent.workers.all)

    def _call(self, to: int, function: Callable[..., Any], args: Any, timeout: float) -> Any:
        if self._agent.lifetime.is_over:
            raise self._agent.lifetime.error()
        return self._agent.caller.call(to, function, args, None, timeout, wire.SERVICE)

    def _pause(self, seconds: float) -> None:
        """Sleep as a handler should, without holding its slot."""
        self._agent.scheduler.wait(Latch(), time.monotonic() + seconds)

    def records(self) -> Iterator[WaitingForActor]:
        for name, began in self._looking.copy().values():
            yield WaitingForActor(name, time.monotonic() - began)

    def stop(self) -> None:
        _by_agent.pop(self._agent, None)
        self._own = {}


def _list_claims(name: str, new: Claim | None) -> list[int]:
    """On a name's home: return the workers that have claimed it, and then add a claim."""
    names = Names.of(Agent.current())
    with names._lock:
        ranks = [*dict.fromkeys(claim.rank for claim in names._listed.get(name, ()))]
        if new is not None:
            names._listed.setdefault(name, {})[new] = None
    return ranks


def _unlist(claim: Claim) -> None:
    names = Names.of(Agent.current())
    names._remove(names._listed, claim)


def _find_holder(name: str, left_out: Claim | None) -> Holder | None:
    names = Names.of(Agent.current())
    with names._lock:
        holders = [it for claim, it in names._own.get(name, {}).items() if claim != left_out]
    return max(holders, key=lambda holder: holder.is_granted, default=None)
