"""The team of a publisher or of a replica, which lasts from one operation to the next.

An operation that is cut short on one rank leaves the ranks at different points: a collective of its
next operation could be matched with one of this operation on another rank. So no operation may
follow it.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import mpirpc
from mpirpc import errors
from mpirpc._mpi.teams.members import open_team_of
from mpirpc._mpi.teams.team import Team
from mpirpc._state import gc_pause
from mpirpc._state.participants import P, Participants, T, TeamParticipants
from mpirpc._state.stateful import LocalState
from mpirpc.rpc.internal import Runtime
from mpirpc.sharding.internal import current_world

_GRACE_SECONDS = 5.0  # so that a rank whose own wait times out can still tell the others
_ERRORS = (
    *(errors.StateMismatchError, errors.CheckpointError, errors.DeadlineError),
    *(errors.WorkerLostError, errors.LimitError, ValueError, TypeError, MemoryError),
    errors.MpirpcError,
)

# The teams of sides that were dropped. A finalizer may run on a thread that must not close a team,
# so the next new side closes them.
_dropped: deque[_OpenTeam] = deque()


class _OpenTeam:
    """A team that is closed when RPC shuts down, at the latest."""

    def __init__(self, team: Team) -> None:
        self.team, self.lock = team, threading.Lock()
        self.is_closed, self.is_in_step = False, True
        self.runtime = Runtime()
        self._cancel = self.runtime.at_shutdown(self.close)

    def release(self, is_clean: bool) -> None:
        self.is_in_step = is_clean

    def close(self) -> None:
        self.is_closed = True
        self._cancel()
        self.team.close(clean=self.is_in_step and not self.lock.locked())


class Side:
    """The ranks of one publisher, or of one replica."""

    def __init__(self, purpose: str, comm: Any, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ValueError(f"timeout is in seconds, or None for no limit; not {timeout!r}")
        me = mpirpc.get_worker_info().id
        while _dropped:
            _dropped.popleft().close()
        self.timeout = float("inf") if timeout is None else timeout
        self.rpc_timeout = timeout or 0.0  # to RPC, 0 means for ever
        self._purpose = purpose
        team = open_team_of(purpose, comm, timeout and timeout + _GRACE_SECONDS, may_retry=True)
        self._open = _OpenTeam(team)
        self.close = self._open.close
        weakref.finalize(self, _dropped.append, self._open)
        self.position, self.ranks = team.rank, list(team.job_ranks)
        self.workers: list[int] = self.allgather(me)

    def allgather(self, value: T) -> list[T]:
        return self._open.team.allgather(value, self._purpose)

    def local_state(self, state: object) -> LocalState:
        rank, job_size = current_world()
        return LocalState(
            [((), state)],
            rank=rank,
            job_size=job_size,
            position=self.position,
            callers=len(self.ranks),
            collective=True,
            timeout=self.rpc_timeout,
        )

    def run(
        self, operation: Callable[..., object], own: P, direct: Callable[[Participants[P]], T]
    ) -> T:
        """Run the phases of one operation on all ranks. The first rank runs `direct`."""
        team = self._open.team
        with self._alone(operation):
            participants = Participants(own, self._purpose, _ERRORS)
            if team.size > 1:
                participants = TeamParticipants(
                    own, self._purpose, team, self._open.release, _ERRORS
                )
                self._open.is_in_step = False
            with contextlib.closing(participants), gc_pause.allowed():
                return participants.run(direct)

    @contextlib.contextmanager
    def _alone(self, operation: Callable[..., object]) -> Iterator[None]:
        state = self._open
        if state.lock.locked():
            raise errors.MpirpcError(
                f"another thread is in {operation.__name__} of {self._purpose}. It takes one call "
                "at a time, so guard those calls with a lock."
            )
        with state.lock, state.runtime.span(operation):
            if state.is_closed:
                raise errors.MpirpcError(f"{self._purpose} has been closed, or RPC shut down")
            if not state.is_in_step:
                raise errors.MpirpcError(
                    f"the ranks of {self._purpose} are out of step, since an earlier call stopped "
                    "halfway on this rank. Make it again, on all of its ranks."
                )
            yield
