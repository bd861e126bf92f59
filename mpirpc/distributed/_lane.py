"""Runs one group's collectives in the order of their calls.

A blocking call on an idle lane runs on the caller's thread, which saves two hand-offs. All others
queue for the lane's thread. `_turn` is held while a collective runs. The lane stays busy through
a future's callbacks, and a collective that a callback starts goes before those queued (PowerSGD's
hook does that). So every rank gets the same order, whatever the timing.
"""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable

from mpirpc._mpi.collectives import Collectives
from mpirpc.distributed._staging import abandon
from mpirpc.distributed._work import Work, explained
from mpirpc.errors import MpirpcError

Step = Callable[[], None]


class Refusal(MpirpcError):
    """Every rank declined a collective before it began, so the group is as good as before."""


class Lane:
    def __init__(self, wire: Collectives, who: str) -> None:
        self.failure: str | None = None  # after one, the ranks' collectives no longer pair up
        self._wire, self._who = wire, who
        self._turn = threading.Lock()
        self._queued: collections.deque[tuple[str, Step, Work]] = collections.deque()
        self._busy = False  # set before an entry leaves the queue
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def run_if_idle(self, name: str, step: Callable[..., None], *arguments: object) -> bool:
        if (self._queued or self._busy) and not self.is_current():
            return False
        if not self._turn.acquire(False):
            return False
        try:
            self._run(name, step, *arguments)
        finally:
            self._turn.release()
        return True

    def submit(self, name: str, step: Step, work: QueuedWork) -> None:
        work.lane = self
        if self.is_current():
            self._complete(name, step, work)
            return
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="mpirpc-collectives", daemon=True
                )
                self._thread.start()
        self._queued.append((name, step, work))
        self._wakeups.put(True)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def run_until(self, work: Work) -> None:
        """For a callback that waits for a collective queued behind it."""
        while self._queued and not work.is_completed():
            self._complete(*self._queued.popleft())

    def close(self) -> None:
        """Finish what was started. The group's timeout bounds that."""
        if self.is_current():
            raise MpirpcError(f"{self._who}: a future's callback cannot destroy its own group")
        if self._thread is not None:
            self._wakeups.put(False)
            self._thread.join()
        with self._turn:
            pass

    def _serve(self) -> None:
        while self._wakeups.get():
            self._busy = True
            while self._queued:
                self._complete(*self._queued.popleft())
            self._busy = False

    def _complete(self, name: str, step: Step, work: Work) -> None:
        try:
            with self._turn:
                self._run(name, step)
        except BaseException as error:
            work.finish(error)
        else:
            work.finish()

    def _run(self, name: str, step: Callable[..., None], *arguments: object) -> None:
        if self.failure is not None:
            raise MpirpcError(
                f"{self._who}: cannot run {name}, because an earlier collective of this group "
                f"failed. Destroy the group and make a new one. The failure was: {self.failure}"
            )
        try:
            step(*arguments)
        except Refusal:
            raise
        except BaseException as error:
            abandon((step, arguments, self._wire))
            ours = explained(error, f"{self._who}: {name}")
            self.failure = str(ours) or type(ours).__name__
            raise ours from ours.__cause__


class QueuedWork(Work):
    lane: Lane

    def _block(self, seconds: float | None) -> None:
        if self.lane.is_current():
            self.lane.run_until(self)
        if not self._done:
            super()._block(seconds)
