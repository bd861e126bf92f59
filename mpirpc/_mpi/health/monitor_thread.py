"""The one thread that steps every watch. It exists only while a watched team is open.

`_lock` guards which teams each watch has, and the thread.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Sequence

from mpirpc._mpi import library, registry
from mpirpc._mpi.health.monitor import Watch
from mpirpc._mpi.registry import Report, TeamId
from mpirpc._process import ending

_TICK = 0.2
_HURRIED_TICK = 0.005
_SECONDS_TO_JOIN_AN_ABORT = 1.5

watches: dict[tuple[int, ...], Watch] = {}  # by their ranks in COMM_WORLD
has_left = False  # an atexit handler can still open teams, but nothing watches them
_lock = threading.Lock()
_thread: _Thread | None = None


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name=registry.WATCH_THREAD, daemon=True)
        self.alarm = threading.Event()
        self.is_wanted = True

    def run(self) -> None:
        tick = _TICK
        try:
            while True:
                if self.alarm.wait(tick):
                    self.alarm.clear()
                if not self.is_wanted:
                    return
                active = [watch for watch in watches.copy().values() if watch.teams]
                for watch in active:
                    watch.step()
                tick = _HURRIED_TICK if any(each.is_in_a_hurry() for each in active) else _TICK
        except Exception:
            traceback.print_exc()
            library.abort(1, "cannot watch the other ranks any more")

    def stop(self) -> None:
        self.is_wanted = False
        self.alarm.set()
        if self is not threading.current_thread():
            self.join()


def add(watch: Watch, team: registry.Listed) -> None:
    global _thread
    with _lock:
        ending.set_farewell(_leave)
        ending.set_way_to_end_others(_end_others)
        if not watch.teams:
            watch.wake()
        watch.teams[team.id] = team
        if _thread is None and not has_left:
            thread = _Thread()
            try:
                thread.start()
            except RuntimeError:
                return  # in an atexit handler, from Python 3.12
            _thread = thread


def remove(watch: Watch, team: registry.Listed) -> None:
    with _lock:
        del watch.teams[team.id]
        if watch.teams or has_left:
            return
        is_last = not any(each.teams for each in watches.copy().values())
        thread = _take_thread() if is_last else None
    if thread is not None:
        thread.stop()
    watch.rest()


def roll_call(
    watch: Watch, ranks: Sequence[int], team: TeamId, timeout: float, full: bool
) -> dict[int, Report]:
    """The reports of those of `ranks` that answer in time."""
    if has_left or not ranks:
        return {}
    deadline = time.monotonic() + timeout
    number = watch.ask(ranks, team, full)
    try:
        if (thread := _thread) is not None:
            thread.alarm.set()
        while time.monotonic() < deadline and any(watch.may_yet_answer(number, r) for r in ranks):
            if thread is None or thread is threading.current_thread():
                watch.step()
            time.sleep(_HURRIED_TICK)
    finally:
        answers = watch.end_roll_call(number)
    return answers


def _take_thread() -> _Thread | None:
    global _thread
    thread, _thread = _thread, None
    return thread


def _end_others(status: int) -> None:
    everyone, end = list(watches.values()), time.monotonic() + _SECONDS_TO_JOIN_AN_ABORT
    for watch in everyone:
        watch.announce_abort(status)
    while time.monotonic() < end:
        for watch in everyone:
            watch.listen()
        time.sleep(_HURRIED_TICK)
    for watch in everyone:
        watch.kill_stragglers()


def _leave() -> None:
    """Wait for the other ranks here, where that can be watched, and not in MPI_Finalize."""
    global has_left
    with _lock:
        thread = _take_thread()
    if thread is not None:
        thread.stop()
    began, remaining = time.monotonic(), list(watches.values())
    while remaining := [watch for watch in remaining if not watch.leave()]:
        time.sleep(min(0.001 + (time.monotonic() - began) / 50, _TICK / 2))
    has_left = True
