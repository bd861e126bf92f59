"""How the ranks of one collective call on a ShardedTensor agree on it, and fail together.

A bad argument on one rank must not leave the others waiting. So each rank first checks and prepares
its side, and all exchange the outcome before any data moves. If one has failed, all raise the same
error. A rank that fails later, while data moves, sends the others a notice.

Each call has a team of its own, and runs on one thread, so there is no lock.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import xxhash

from mpirpc._memory.views import is_out_of_memory
from mpirpc._mpi.transfer import failures
from mpirpc._process import interrupts
from mpirpc.errors import MpirpcError
from mpirpc.sharding import _world

if TYPE_CHECKING:
    from mpirpc._mpi.teams.members import Members
    from mpirpc._mpi.teams.team import Team

T = TypeVar("T")

FLOW_TAG, _NOTICE_TAG = 0, 1


class RankMeeting:
    """One rank's side of one collective call. `team` is None in a fake world of one rank."""

    def __init__(self, team: Team | None, operation: str) -> None:
        self.team, self.operation = team, operation
        self.rank = _world.current().rank
        self.notices = None if team is None else failures.Notices(team, _NOTICE_TAG)
        self.common_error: Exception | None = None

    def common(self, error: Exception) -> Exception:
        """Mark and return an error that every rank raises here, so that none needs a notice."""
        self.common_error = error
        return error

    def check(self) -> None:
        """Raise if another rank has broken off or died. After a death, the living leave too."""
        if self.team is not None and self.notices is not None:
            self.team.check_alive(self.operation)
            self.notices.check(self.operation, only_urgent=True)

    def share(self, function: Callable[[], T]) -> dict[int, T]:
        """Return every member's result of `function`, by rank in the job. If one raises, all do."""
        results: dict[int, T] = {}
        fault: Exception | None = None
        cause = None
        try:
            results[self.rank] = function()
        except Exception as error:
            if interrupts.came_from_handler(error):
                raise
            where, cause = f"{self.operation}: rank {self.rank}", error
            if is_out_of_memory(error):
                fault = MpirpcError(f"{where} is out of memory ({error})")
            else:
                fault = ValueError(f"{where}: {error}")
        replies = [(results, fault)]
        if self.team is not None:
            replies = self.team.allgather(replies[0], self.operation, self.check)
        for _, fault in replies:
            if fault is not None:
                raise self.common(fault) from cause
        return {rank: result for each, _ in replies for rank, result in each.items()}

    def agree(self, function: Callable[[], object]) -> list[int]:
        """Raise on all ranks unless `function` returns a value with the same repr on each.

        Returns the members' ranks in the job, in the order of the team.
        """
        digests = self.share(lambda: xxhash.xxh3_64_digest(repr(function()).encode()))
        first, *others = digests
        for other in others:
            if digests[other] != digests[first]:
                raise self.common(
                    ValueError(
                        f"{self.operation}: ranks {first} and {other} were given different sizes, "
                        "dtypes, specs or ranks. Every rank must make the same call."
                    )
                )
        return list(digests)


@contextlib.contextmanager
def meet(operation: str, comm: Members | None, timeout: float | None) -> Iterator[RankMeeting]:
    """Open a team for one collective call, and tell the other ranks if the block fails.

    The caller must be `uninterruptible`. Otherwise a signal's exception could arrive where nothing
    would tell the others.
    """
    meeting = RankMeeting(_world.open_team(operation, comm, timeout), operation)
    team, notices = meeting.team, meeting.notices
    if team is None or notices is None:
        yield meeting
        return
    is_clean = False
    try:
        yield meeting
        is_clean = True
    except BaseException as error:
        is_clean = error is meeting.common_error
        ours = failures.explained(error, team, operation)
        if not (is_clean or failures.is_waited_out(ours)):
            notices.send(is_urgent=True)
        raise ours from ours.__cause__
    finally:
        meeting.common_error = None  # or a cycle through its frames would keep the tensors alive
        team.close(is_clean and not notices.has_any)
