"""The one thread that polls every monitor, and what other threads ask of it.

The thread exists only while a monitored team is open. It polls five times a second, and much faster
while a roll call is under way. It also watches the one MPI call that blocks
(`watch_blocking_call`). When the rank exits or aborts the job, the thread that does so polls the
monitors itself.

`_lock` guards which teams each monitor has, and `_thread`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import watchdog
from mpirpc._mpi.health.monitor import Monitor
from mpirpc._mpi.registry import Report, TeamId
from mpirpc._mpi.waiting import backoff
from mpirpc._process import ending, interrupts, launcher, shared_memory, terminal
from mpirpc._text import log, name_ranks

ROLL_CALL_SECONDS = 2.0
_SECONDS_FOR_REQUEST = 30.0
_TICK = 0.2
_POLLING_TICK = 0.005
_SECONDS_TO_JOIN_AN_ABORT = 1.5

monitors: dict[tuple[int, ...], Monitor] = {}  # by their ranks in COMM_WORLD
has_left = False  # the final barrier is over; teams opened after it are not monitored
_lock = threading.Lock()
_thread: _MonitorThread | None = None
_blocking_calls: dict[int, _BlockingCall] = {}  # by the thread that is inside each


@dataclasses.dataclass
class _BlockingCall:
    wait: registry.Wait
    began: float
    timeout: float
    warnings: int = 0


class _MonitorThread(threading.Thread):
    # At a breakpoint, the debuggers of VS Code and PyCharm suspend every thread but those with
    # this mark. Without its heartbeats, the rank would be taken for frozen.
    pydev_do_not_trace = True

    def __init__(self) -> None:
        super().__init__(name=registry.MONITOR_THREAD, daemon=True)
        self.alarm = threading.Event()  # ends the thread's sleep early
        self.is_wanted = True

    def run(self) -> None:
        tick = _TICK
        try:
            while True:
                if self.alarm.wait(tick):
                    self.alarm.clear()
                if not self.is_wanted:
                    return watchdog.rest()
                watchdog.beat()
                active = [monitor for monitor in monitors.copy().values() if monitor.teams]
                for monitor in active:
                    monitor.poll()
                _check_blocking_calls()
                tick = _POLLING_TICK if any(each.wants_polling() for each in active) else _TICK
        except Exception:
            traceback.print_exc()
            library.abort(1, "cannot watch the other ranks any more")

    def stop(self) -> None:
        self.is_wanted = False
        self.alarm.set()
        if self is not threading.current_thread():
            self.join()


def add(monitor: Monitor, team: registry.Listed) -> None:
    """Have `monitor` watch for this team, and start the thread if it is not running."""
    global _thread
    with _lock:
        ending.set_final_barrier(_leave)
        ending.set_way_to_end_others(_end_others)
        ending.clear_other_hosts = _clear_other_hosts
        terminal.on_rank_zero = _on_rank_zero
        if not monitor.teams:
            monitor.wake()
        monitor.teams[team.id] = team
        if not has_left:
            watchdog.beat()  # now, in case the rank freezes before the thread's first turn
        if _thread is None and not has_left:
            thread = _MonitorThread()
            try:
                thread.start()
            except RuntimeError:
                return  # from Python 3.12, no thread can be started in an atexit handler
            _thread = thread


def remove(monitor: Monitor, team: registry.Listed) -> None:
    """Undo `add`. A monitor rests after its last team, and the thread ends when all rest."""
    with _lock:
        del monitor.teams[team.id]
        if monitor.teams or has_left:
            return
        is_last = not any(each.teams for each in monitors.copy().values())
        thread = _take_thread() if is_last else None
    if thread is not None:
        thread.stop()
    monitor.rest()


@interrupts.uninterruptible
def roll_call(
    monitor: Monitor, ranks: Sequence[int], team: TeamId, timeout: float, full: bool
) -> dict[int, Report]:
    """Return the reports of those of `ranks` that answer within `timeout`, by rank."""
    if has_left or not ranks:
        return {}
    return _collect(monitor, monitor.ask(ranks, team, full), ranks, team, timeout, full)


@interrupts.uninterruptible
def _on_rank_zero(function: Callable[..., object], *args: object) -> Any:
    """Have rank 0's monitor call a function of `terminal.py`. Raises OSError if it cannot."""
    for monitor in monitors.copy().values():
        if monitor.teams and 0 in monitor.job_ranks and not has_left:
            rank = monitor.job_ranks.index(0)
            number = monitor.request(rank, function, args)
            answers = _collect(monitor, number, [rank], (), _SECONDS_FOR_REQUEST, full=True)
            if rank not in answers:
                raise OSError(f"rank 0 {monitor.why_silent(rank)}")
            if isinstance(answer := answers[rank], OSError):
                raise answer
            return answer
    raise OSError(
        "the keyboard's input comes through rank 0, and this rank has neither RPC nor a process "
        "group open with rank 0"
    )


def _collect(
    monitor: Monitor, number: int, ranks: Sequence[int], team: TeamId, timeout: float, full: bool
) -> dict[int, Any]:
    """Wait for the answers to the roll call or request with this number, and return them."""
    try:
        if (thread := _thread) is not None:
            thread.alarm.set()
        left, last = timeout, time.monotonic()
        while left > 0 and any(monitor.may_yet_answer(number, rank) for rank in ranks):
            if thread is None or thread is threading.current_thread():
                monitor.poll()
            _pause()
            # If this rank was itself held up, the others are not to blame for that time.
            before, last = last, time.monotonic()
            left -= min(last - before, _TICK)
    finally:
        answers = monitor.end_roll_call(number, ranks, team, full)
    return answers


@interrupts.interruptible
def _pause() -> None:
    interrupts.deliver()
    time.sleep(_POLLING_TICK)


def _take_thread() -> _MonitorThread | None:
    global _thread
    thread, _thread = _thread, None
    return thread


def _end_others(status: int) -> None:
    """Make every other rank exit with `status`. Under ULFM, MPI_Abort ends only its caller."""
    everyone, end = list(monitors.values()), time.monotonic() + _SECONDS_TO_JOIN_AN_ABORT
    for monitor in everyone:
        monitor.announce_abort(status)
    while time.monotonic() < end:
        for monitor in everyone:
            monitor.listen()
        time.sleep(_POLLING_TICK)
    for monitor in everyone:
        monitor.kill_stragglers()


def _clear_other_hosts() -> None:
    """Before an abort, have one rank of each other host remove the job's files from /dev/shm."""
    asked = [
        (monitor, monitor.request(rank, shared_memory.remove_leftovers, ()), rank)
        for monitor in monitors.copy().values()
        for rank in monitor.one_on_each_other_host()
    ]
    while asked := [each for each in asked if each[0].may_yet_answer(*each[1:])]:
        for monitor in monitors.copy().values():
            monitor.listen()
        time.sleep(_POLLING_TICK)


def _leave() -> None:
    """Wait until every other rank has reached its end too.

    MPI_Finalize would wait for them as well, but inside it this rank could neither answer a roll
    call nor notice a death.
    """
    global has_left
    with _lock:
        thread = _take_thread()
    if thread is not None:
        thread.stop()
    began, remaining = time.monotonic(), list(monitors.values())
    while remaining := [monitor for monitor in remaining if not monitor.leave()]:
        watchdog.beat()
        time.sleep(backoff(time.monotonic() - began, _TICK / 2))
    watchdog.rest()
    has_left = True


@contextlib.contextmanager
def watch_blocking_call(wait: registry.Wait, timeout: float | None) -> Iterator[None]:
    """Have the monitor's thread watch a block that makes a communicator with a blocking MPI call.

    Nothing can make that call return early, so it cannot raise a DeadlineError. Every member has
    promised to enter it, so it takes long only if a member freezes or MPI is at fault. The thread
    then warns, and ends the job once `timeout` has passed as well.
    """
    thread, began = threading.get_ident(), time.monotonic()
    try:
        registry.waits[thread] = (wait, began)
        _blocking_calls[thread] = _BlockingCall(
            wait, began, math.inf if timeout is None else timeout
        )
        yield
    finally:
        _blocking_calls.pop(thread, None)
        registry.waits.pop(thread, None)


def _check_blocking_calls() -> None:
    for call in _blocking_calls.copy().values():
        waited, patience = time.monotonic() - call.began, launcher.warn_after()
        if waited < patience:
            continue
        text = (
            f"has waited {waited:.0f} s for MPI to make the communicator of {call.wait.purpose}, "
            f"with {name_ranks(call.wait.ranks)}"
        )
        if waited >= patience + call.timeout:
            library.abort(1, f"{text}, in an MPI call that cannot be interrupted")
        if waited >= patience * 2**call.warnings:
            call.warnings += 1
            log.warning("mpirpc: rank %d: %s", library.start().COMM_WORLD.rank, text)
