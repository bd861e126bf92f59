"""Runs the generators of `create.py` that open a team, and deals with a rank that gives up.

A rank gives up when its wait times out or is interrupted. It then tells the other members through
their monitor, so that those who come late fail at once. The first time that some ranks meet they
have no monitor, and the others cannot even make one without this rank. So a background thread
continues the abandoned opening until the monitor exists, and tells them then.

`run_with_retries` lets a rank that missed an attempt catch up with the others.

`_lock` guards `_abandoned` and `_thread`. Only that thread continues an abandoned opening.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from mpirpc._memory import quarantine
from mpirpc._mpi import library
from mpirpc._mpi.teams.subsets import release_turn, releasing_turn
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.waiting import LONGEST_NAP, wait_until
from mpirpc._process import ending, interrupts
from mpirpc.errors import DeadlineError, LimitError, MpirpcError, WorkerLostError

# A way to open a team. It yields a test for each thing that it must wait for, and has set the
# team's `comm` by its end.
Waits = Iterator[Callable[[], object]]

_TICK = LONGEST_NAP  # making a communicator can take Open MPI hundreds of round trips
_SECONDS_AT_EXIT = 1.0  # for ranks that are arriving just then
_SECONDS_TO_COME_BACK = 3.0  # for a rank that has given up to start its next attempt


class GoSignal:
    """A member's test for the leader's GO, the last message of the handshake in `create.py`.

    After GO the other members enter a blocking call, which returns only if this rank enters it too.
    So a rank that gives up during this wait must call `honour`.
    """

    def __init__(self, has_heard: Callable[[], object]) -> None:
        self._has_heard = has_heard

    def __call__(self) -> object:
        return self._has_heard()

    def honour(self, team: Team, waits: Waits) -> None:
        """Enter the blocking call after all, if the leader sent GO just as this rank gave up.

        A roll call of the leader settles that. Its answer comes after any GO, and once it has heard
        that this rank gave up, it sends none.
        """
        team.counts([0])
        with contextlib.suppress(library.start().Exception):
            if self._has_heard():
                next(waits, None)


class _AbandonedOpening:
    """An opening that its caller has given up, and that the background thread continues."""

    def __init__(
        self, team: Team, waits: Waits, done: Callable[[], object], timed_out: bool
    ) -> None:
        self.team, self.waits, self.done, self.timed_out = team, waits, done, timed_out

    def advance(self) -> bool:
        """Go on as far as possible without waiting. Return True once the others have been told."""
        with contextlib.suppress(StopIteration, library.start().Exception):
            while self.team.monitor is None:
                if not self.done():
                    return False
                self.done = next(self.waits)
        self.team.tell_gave_up(self.timed_out)
        self.team.leave(clean=False)
        _left_behind.append(self.done)
        return True


_lock = threading.Lock()
_abandoned: dict[tuple[int, ...], deque[_AbandonedOpening]] = {}  # by members, oldest first
_thread: threading.Thread | None = None
# The tests of requests that nobody waits for. They run once more at exit, where MPICH complains of
# requests that have completed but were never tested.
_left_behind: list[Callable[[], object]] = []
_stop_at = float("inf")


@interrupts.uninterruptible
def run(team: Team, waits: Waits, on_quitter: Callable[[Team], object] | None = None) -> Team:
    """Open the team by waiting for each of `waits` in turn, and return it.

    If that fails because another rank gave up, `on_quitter` is called while the team can still hold
    a roll call.
    """
    members, operation = tuple(team.job_ranks), f"the start of {team.purpose}"
    done: Callable[[], object] = _nothing
    try:
        # MPI matches collectives by order, so the abandoned ones go first.
        if members in _abandoned:
            team.wait_for(lambda: members not in _abandoned, operation)
        for done in waits:
            team.wait_for(releasing_turn(done), operation)
        if team.monitor is not None:
            team.monitor.note_running(team.monitored_ranks)
        interrupts.deliver()  # if a held signal raised any later, nobody would close the team
    except BaseException as error:
        quarantine.leak(waits)  # the generator's variables hold buffers that MPI may still use
        is_mpi_error = isinstance(error, library.start().Exception)
        # In these cases the other members find out without being told.
        is_known = is_mpi_error or isinstance(error, WorkerLostError) or team.quitter() is not None
        if not is_known and team.monitor is None and team.size > 1:
            _continue_in_background(
                _AbandonedOpening(team, waits, done, isinstance(error, DeadlineError))
            )
            raise
        if not is_known:
            team.tell_gave_up(isinstance(error, DeadlineError))
        try:
            if isinstance(done, GoSignal) and not is_mpi_error:
                done.honour(team, waits)
            if on_quitter and team.quitter() and type(error) in (DeadlineError, MpirpcError):
                on_quitter(team)
        finally:
            team.leave(clean=False)
            release_turn()  # also for the communicators that the program makes itself
        if not is_mpi_error:
            _left_behind.append(done)
            ending.before_finalize(_stop)
        if lost := team.blame(error, operation):
            raise lost from error
        if is_mpi_error and _has_no_communicator(error):
            raise _limit_error(team) from error
        raise
    return team


def _nothing() -> bool:
    return True


def _has_no_communicator(error: Any) -> bool:
    """Return whether MPI's error most likely means that it has run out of communicators.

    The libraries give no reason when that fails an `Idup`, only a general class of error.
    """
    mpi = library.start()
    kind = mpi.ERR_INTERN if library.describe().is_open_mpi else mpi.ERR_OTHER
    return bool(error.Get_error_class() == kind)


def _limit_error(team: Team) -> LimitError:
    return LimitError(
        f"rank {team.job_ranks[team.rank]}: {library.describe()} cannot make a communicator for "
        f"{team.purpose}, most likely because a rank has none left. Each process group takes one, "
        "and MPICH has about 2,000 for a process. Make groups once and reuse them, call "
        "destroy_process_group(group) on those that are no longer needed, and Free() the "
        "program's own communicators."
    )


def _continue_in_background(opening: _AbandonedOpening) -> None:
    global _thread
    with _lock, contextlib.suppress(RuntimeError):  # if no thread can be started
        if _thread is None:
            thread = threading.Thread(target=_finish, name="mpirpc-open", daemon=True)
            thread.start()
            _thread = thread
        _abandoned.setdefault(tuple(opening.team.job_ranks), deque()).append(opening)
        ending.before_finalize(_stop)


def _finish() -> None:
    """The background thread: continue the abandoned openings, the oldest of each group first."""
    global _thread
    while True:
        time.sleep(_TICK)
        with _lock:
            for members, queue in list(_abandoned.items()):
                if queue[0].advance():
                    queue.popleft()
                if not queue:
                    del _abandoned[members]
            if not _abandoned or time.monotonic() >= _stop_at:
                _thread = None
                return


def _stop() -> None:
    """Before MPI is finalized: give the background thread a last moment, and join it."""
    global _stop_at
    _stop_at = time.monotonic() + _SECONDS_AT_EXIT
    if (thread := _thread) is not None:
        thread.join()
    for done in _left_behind:
        with contextlib.suppress(library.start().Exception):
            done()


class _Superseded(Exception):
    """The rank that gave up on this attempt is already waiting in a later one."""


def run_with_retries(attempt: Callable[[], tuple[Team, Waits]], timeout: float | None) -> Team:
    """Open a team although its members have not all made the same number of attempts.

    Suppose that rank 0 times out while rank 1 is late, and tries again. Rank 1's first attempt
    pairs with the one that rank 0 abandoned, and fails. If both simply retried, rank 1 would stay
    one attempt behind for ever. So when an attempt fails because a rank gave up, and that rank is
    seen to be waiting in another one, this rank goes straight on to its own next attempt.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout

    def follow_quitter(team: Team) -> None:
        seconds = min(_SECONDS_TO_COME_BACK, deadline - time.monotonic())
        if seconds > 0 and wait_until(lambda: _is_back(team), seconds):
            raise _Superseded

    while True:
        team, waits = attempt()
        try:
            return run(team, _confirmed(team, waits), follow_quitter)
        except _Superseded:
            continue


def _confirmed(team: Team, waits: Waits) -> Waits:
    """Add a barrier to an opening, which shows that no member has given up on it.

    Without the barrier, MPI can finish the communicator from the messages that such a member left
    behind.
    """
    yield from waits
    yield lambda: True  # an abandoned opening stops here at the latest, before the barrier
    yield team.for_collectives.Ibarrier().Test


def _is_back(team: Team) -> bool:
    """Return whether the rank that gave up is now waiting to open another team like this one."""
    quitter = team.quitter()
    reports = team.roll_call([team.job_ranks.index(quitter[0])]) if quitter else {}
    return any(
        wait.team != team.id
        and (wait.purpose, wait.collective, [*wait.ranks]) == (team.purpose, 0, [*team.job_ranks])
        for report in reports.values()
        for wait in report.waits
    )
