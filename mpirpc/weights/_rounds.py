"""Runs a step on every rank of a publisher or a replica, so that all go on or all raise.

In a round each rank does its part, the first rank decides from all the parts, and every rank gets
that decision. A round that is cut short leaves the ranks out of step, and none may follow it.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import mpirpc
from mpirpc import errors
from mpirpc._mpi.teams.members import open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._state.stateful import LocalState
from mpirpc._text import FEW, name_ranks
from mpirpc.rpc.internal import Runtime
from mpirpc.sharding.internal import current_world

_P = TypeVar("_P")
_D = TypeVar("_D")

_GRACE_SECONDS = 5.0  # so that a rank whose own wait times out can still tell the others
_KINDS = (
    *(errors.StateMismatchError, errors.CheckpointError, errors.DeadlineError),
    *(errors.WorkerLostError, errors.LimitError, ValueError, TypeError, MemoryError),
)

_dropped: deque[_Meeting] = deque()  # a finalizer may run on a thread that must not close a team


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> _Failure:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), errors.MpirpcError)
        return cls(kind, str(error) if isinstance(error, kind) else repr(error))


class _Meeting:
    """A team, which is closed with RPC at the latest."""

    def __init__(self, team: Team) -> None:
        self.team, self.lock = team, threading.Lock()
        self.is_closed, self.cut_by = False, ""
        self.runtime = Runtime()
        self._cancel = self.runtime.at_shutdown(self.close)

    def close(self) -> None:
        self.is_closed = True
        self._cancel()
        self.team.close(clean=not (self.cut_by or self.lock.locked()))


class Rounds:
    def __init__(self, purpose: str, comm: Any, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout is in seconds, or None for no limit; not {timeout!r}")
        me = mpirpc.get_worker_info().id
        while _dropped:
            _dropped.popleft().close()
        self.timeout = float("inf") if timeout is None else timeout
        self._purpose = purpose
        self._agreed: int | None = None  # the id of an error that all ranks raise in one round
        team = open_team_of(purpose, comm, timeout and timeout + _GRACE_SECONDS, may_retry=True)
        self._team, self._meeting = team, _Meeting(team)
        self.close = self._meeting.close
        weakref.finalize(self, _dropped.append, self._meeting)
        self.position, self.ranks = team.rank, list(team.job_ranks)
        self.workers: list[int] = team.allgather(me, purpose)

    def local_state(self, state: object) -> LocalState:
        rank, job_size = current_world()
        return LocalState([((), state)], {}, rank, job_size, self.position, len(self.ranks), True)

    @contextlib.contextmanager
    def alone(self, operation: Callable[..., object]) -> Iterator[None]:
        """Enclose the rounds of one operation, which traces show."""
        meeting = self._meeting
        if meeting.lock.locked():
            raise errors.MpirpcError(
                f"another thread is in {operation.__name__} of {self._purpose}"
            )
        with meeting.lock, meeting.runtime.span(operation):
            if meeting.is_closed:
                raise errors.MpirpcError(f"{self._purpose} has been closed, or RPC shut down")
            if meeting.cut_by:
                raise errors.MpirpcError(
                    f"the ranks of {self._purpose} are out of step, since {meeting.cut_by} stopped "
                    "this one between them. Make a new one."
                )
            # Unless the ranks end it together, another's round might meet a different one of ours.
            meeting.cut_by, self._agreed = "an exception" * (len(self.ranks) > 1), None
            try:
                yield
            except BaseException as error:
                if meeting.cut_by:
                    meeting.cut_by = "" if id(error) == self._agreed else repr(error)
                raise
            meeting.cut_by = ""

    def run(self, part: Callable[[], _P], decide: Callable[[list[_P]], _D]) -> _D:
        if len(self.ranks) == 1:
            return decide([part()])
        own: BaseException | None = None
        outcome: Any
        try:
            try:
                outcome = part()
            except BaseException as error:
                own, outcome = error, _Failure.of(error)
            if (parts := self._team.gather(outcome, self._purpose)) is not None:
                try:
                    outcome = self._first_failure(parts) or decide(parts)
                except BaseException as error:
                    own, outcome = error, _Failure.of(error)
            outcome = self._team.broadcast(outcome, self._purpose)
        except BaseException as error:
            self._meeting.cut_by = repr(error)
            raise
        if not isinstance(outcome, _Failure):
            return outcome
        if own is None or isinstance(own, Exception):
            cause, own = own, outcome.kind(outcome.message)
            own.__cause__ = cause
        self._agreed = id(own)
        raise own

    def _first_failure(self, parts: list[Any]) -> _Failure | None:
        ranks = defaultdict(list)
        for rank, part in zip(self.ranks, parts, strict=True):
            if isinstance(part, _Failure):
                ranks[part].append(rank)
        lines = [f"{name_ranks(them, FEW)}: {it.message}" for it, them in ranks.items()]
        return _Failure(next(iter(ranks)).kind, "\n".join(lines[:FEW])) if ranks else None

    def agreed(self, what: str, values: list[_P]) -> _P:
        """For `decide`: the value that every rank must have given."""
        for rank, value in zip(self.ranks, values, strict=True):
            if value != values[0]:
                raise ValueError(
                    f"rank {self.ranks[0]} gave {values[0]!r} as {what}, but rank {rank} {value!r}"
                )
        return values[0]


def nothing(*_: object) -> None:
    """For a round that lacks a part or a decision."""
