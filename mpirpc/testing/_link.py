"""Joins the ranks of a pytest run, and ends the run with one report when they cannot go on.

A test that fails on one rank often leaves the others waiting for it, where no exception can reach
them. So each rank has a guard thread with a deadline. When that passes, the guard sends all ranks
an alarm, each answers with its failure and its stacks, and one rank prints them all and aborts.

The link has a communicator and a thread of its own, not a team, so that tests see only the threads
and teams that they made. `_lock` guards the mailbox and what has arrived in it.
"""

from __future__ import annotations

import faulthandler
import math
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import diagnosis
from mpirpc._mpi.mailbox import RankMailbox
from mpirpc._mpi.waiting import wait_until

_THREAD = "pytest-mpi-alarm"
_TICK = 0.25
_SECONDS_TO_ANSWER = 3.0
# A rank that holds the GIL cannot answer an alarm. So this long after its deadline, `faulthandler`
# prints its stacks from C, and exits.
_SECONDS_BEFORE_DUMP = 8.0
_PYTESTS_FRAMES = re.compile(r'  File "[^"]*/(_pytest|pluggy)/[^\n]*\n(    .*\n)*')


class _RankState(NamedTuple):
    """A rank's answer to an alarm."""

    failure: str | None
    report: registry.Report | None  # None if the rank is done, and only waits for the others


class Link:
    def __init__(self) -> None:
        comm = library.start().COMM_WORLD.Dup()
        self.rank, self.size = comm.rank, comm.size
        # Printed on an abort, since pytest's summary never comes.
        self.earlier_failures: list[str] = []
        self._mailbox = RankMailbox(comm)
        self._lock = threading.RLock()
        self._stdout = os.dup(1)  # tests run with their output captured
        self._values: dict[int, list[tuple[str, Any]]] = {rank: [] for rank in range(self.size)}
        self._states: dict[int, _RankState] = {}
        self._reporters: set[int] = set()  # the ranks that have raised the alarm
        self._activity = ""
        self._deadline: tuple[float, str] = (math.inf, "")  # and what to say when it passes
        self._dump_at = math.inf
        self._failure: str | None = None
        self._is_done = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._stand_guard, name=_THREAD, daemon=True)
        self._thread.start()

    def begin(self, activity: str, timeout: float) -> None:
        """Start something that all ranks must get through within `timeout`, such as a test."""
        self._activity, self._failure, self._is_done = activity, None, False
        now = time.monotonic()
        self._deadline = (now + timeout, f"took longer than mpi_timeout ({timeout:g} s)")
        self._dump_at = now + timeout + _SECONDS_BEFORE_DUMP
        if timeout < 1e6:
            seconds = timeout + _SECONDS_BEFORE_DUMP
            faulthandler.dump_traceback_later(seconds, file=self._stdout, exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()

    def fail(self, failure: str, grace: float) -> None:
        """Note a failure on this rank, and leave only `grace` seconds: others may wait in vain."""
        self._failure = self._failure or failure
        why = f"failed on one rank, and had not ended on all after mpi_grace ({grace:g} s)"
        self._deadline = min(self._deadline, (time.monotonic() + grace, why))

    def exchange(self, label: str, value: Any = None, *, is_last: bool = True) -> list[Any]:
        """Return every rank's value. All ranks must be at the point of the run that `label` names.

        `is_last` says that this rank has finished the present activity, and so is not the one at
        fault if that times out.
        """
        self._is_done = is_last
        if self.rank == 0:
            arrived = [(label, value), *(self._take(rank) for rank in range(1, self.size))]
            for rank, (other, _) in enumerate(arrived):
                if other != label:
                    self._give_up(f"is out of step: rank 0 is at {label}, rank {rank} at {other}")
            values = [value for _, value in arrived]
            with self._lock:
                for rank in range(1, self.size):
                    self._mailbox.send(rank, ("value", (label, values)))
        else:
            with self._lock:
                self._mailbox.send(0, ("value", (label, value)))
            values = self._take(0)[1]
        self._wait_for(lambda: not self._mailbox.behind(), None)
        return values

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._stop.set()
        self._thread.join()

    def _wait_for(self, condition: Callable[[], object], timeout: float | None) -> None:
        def poll() -> object:
            with self._lock:
                self._receive()
                return condition()

        wait_until(poll, timeout)

    def _take(self, rank: int) -> tuple[str, Any]:
        self._wait_for(lambda: self._values[rank], None)
        return self._values[rank].pop(0)

    def _receive(self) -> None:
        with self._lock:
            for rank, (kind, content) in self._mailbox.receive():
                if kind == "value":
                    self._values[rank].append(content)
                elif kind == "state":
                    self._states[rank] = content
                else:  # an alarm
                    faulthandler.cancel_dump_traceback_later()
                    self._reporters.add(rank)
                    self._mailbox.send(rank, ("state", self._state()))

    def _state(self) -> _RankState:
        if self._is_done:
            return _RankState(self._failure, None)
        report = registry.report(self.rank, (), full=True)
        stacks = {name: _PYTESTS_FRAMES.sub("", stack) for name, stack in report.stacks.items()}
        stacks.pop(_THREAD, None)
        return _RankState(self._failure, report._replace(stacks=stacks))

    def _stand_guard(self) -> None:
        while not self._stop.wait(_TICK):
            self._receive()
            deadline, why = self._deadline
            if time.monotonic() >= deadline:
                self._give_up(why)

    def _give_up(self, why: str) -> None:
        """Collect every rank's state, print the report, and abort the job."""
        faulthandler.cancel_dump_traceback_later()
        with self._lock:
            self._states[self.rank] = self._state()
            is_first = not self._reporters
            for rank in set(range(self.size)) - {self.rank}:
                self._mailbox.send(rank, ("alarm", None))
        self._wait_for(lambda: len(self._states) == self.size, _SECONDS_TO_ANSWER)
        # Ranks tend to time out together. Only one reports. The others wait to be aborted, and
        # report only if that rank turns out to be stuck.
        if not is_first or min(self._reporters, default=self.size) < self.rank:
            self._wait_for(lambda: False, 2 * _SECONDS_BEFORE_DUMP + self.rank)
        os.write(self._stdout, self._describe(why).encode(errors="replace"))
        # If a rank has not answered and its dump is due soon, let that be printed before the abort.
        until_dump = self._dump_at + 1 - time.monotonic()
        if len(self._states) < self.size and until_dump < 2 * _SECONDS_BEFORE_DUMP:
            self._wait_for(lambda: False, until_dump)
        library.abort(1)

    def _describe(self, why: str) -> str:
        states = dict(sorted(self._states.items()))
        reports = {rank: state.report for rank, state in states.items() if state.report}
        excuses = {
            rank: "is done" if rank in states else "does not answer: it is frozen or holds the GIL"
            for rank in range(self.size)
            if rank not in reports
        }
        return "\n\n".join(
            [
                "",
                *self.earlier_failures,
                f" {self._activity} ".center(80, "_"),
                *(state.failure for state in states.values() if state.failure),
                diagnosis.render(reports, excuses),
                f"FAILED {self._activity} {why}. The run cannot go on.\n",
            ]
        )
