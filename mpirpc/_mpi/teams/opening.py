"""Takes a team through the waits that open it, and tells the others if this rank gives up.

A monitor carries that news. The first time that some ranks meet there is none yet, and the others
cannot even make it without this rank. So a thread goes on with the waits until there is one.

`_lock` guards `_abandoned`, and whether that thread exists. Only the thread takes those waits.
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
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.waiting import LONGEST_NAP, wait_until
from mpirpc._process import ending, interrupts
from mpirpc.errors import DeadlineError, LimitError, MpirpcError, WorkerLostError

# Yields a test for each thing that it must wait for, and leaves the team with its `comm`.
Waits = Iterator[Callable[[], object]]

_TICK = LONGEST_NAP  # making a communicator can take Open MPI hundreds of round trips
_SECONDS_AT_EXIT = 1.0  # for ranks that are arriving just then


class GoSignal:
    """A test of the leader's word to start the last step, which blocks until this rank comes."""

    def __init__(self, has_heard: Callable[[], object]) -> None:
        self._has_heard = has_heard

    def __call__(self) -> object:
        return self._has_heard()

    def honour(self, team: Team, waits: Waits) -> None:
        """The leader may have given the word just as this rank gave up. Its answer comes later."""
        team.counts([0])
        with contextlib.suppress(library.start().Exception):
            if self._has_heard():
                next(waits, None)


class _AbandonedOpening:
    def __init__(self, team: Team, waits: Waits, done: Callable[[], object], late: bool) -> None:
        self.team, self.waits, self.done, self.timed_out = team, waits, done, late

    def advance(self) -> bool:
        """Take the waits that are due, and say whether nothing more is to be done."""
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
_left_behind: list[Callable[[], object]] = []  # MPICH complains at exit of untested requests
_stop_at = float("inf")


@interrupts.uninterruptible
def run(team: Team, waits: Waits, on_quitter: Callable[[Team], object] | None = None) -> Team:
    """If this fails because another rank gave up, `on_quitter` can still ask the members."""
    members, operation = tuple(team.job_ranks), f"the start of {team.purpose}"
    done: Callable[[], object] = _nothing
    try:
        if members in _abandoned:  # MPI matches collectives by their order
            team.wait_for(lambda: members not in _abandoned, operation)
        for done in waits:
            team.wait_for(done, operation)
        if team.monitor is not None:
            team.monitor.note_running(team.monitored_ranks)
        interrupts.deliver()  # any later, and nobody would close the team
    except BaseException as error:
        quarantine.leak(waits)  # with the buffers in its variables
        is_mpi_error = isinstance(error, library.start().Exception)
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
        if not is_mpi_error:
            _left_behind.append(done)
            ending.before_finalize(_stop)
        if is_mpi_error and _has_no_communicator(error):
            raise _limit_error(team) from error
        raise
    return team


def _nothing() -> bool:
    return True


def _has_no_communicator(error: Any) -> bool:
    """The MPICH family gives no reason when that fails a duplication that does not block."""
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
    with _lock, contextlib.suppress(RuntimeError):  # no thread is to be had
        if _thread is None:
            thread = threading.Thread(target=_finish, name="mpirpc-open", daemon=True)
            thread.start()
            _thread = thread
        _abandoned.setdefault(tuple(opening.team.job_ranks), deque()).append(opening)
        ending.before_finalize(_stop)


def _finish() -> None:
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
    global _stop_at
    _stop_at = time.monotonic() + _SECONDS_AT_EXIT
    if (thread := _thread) is not None:
        thread.join()
    for done in _left_behind:
        with contextlib.suppress(library.start().Exception):
            done()


_SECONDS_TO_COME_BACK = 3.0


class _Superseded(Exception):
    pass


def run_with_retries(attempt: Callable[[], tuple[Team, Waits]], timeout: float | None) -> Team:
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
    """MPI can finish a communicator with what a rank left behind when it gave up."""
    yield from waits
    yield lambda: True  # such a rank takes no step after this
    yield team.comm.Ibarrier().Test


def _is_back(team: Team) -> bool:
    quitter = team.quitter()
    reports = team.roll_call([team.job_ranks.index(quitter[0])]) if quitter else {}
    return any(
        wait.team != team.id
        and (wait.purpose, wait.collective, [*wait.ranks]) == (team.purpose, 0, [*team.job_ranks])
        for report in reports.values()
        for wait in report.waits
    )
