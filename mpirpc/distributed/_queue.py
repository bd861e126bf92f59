"""Runs one group's collectives in the order of their calls.

A blocking call on an idle queue runs on the caller's thread, which saves two hand-offs. All others
queue for the queue's thread. `_turn` is held while a collective runs. The queue stays busy through
a future's callbacks, and a collective that a callback starts goes before those queued (PowerSGD's
hook does that). So every rank gets the same order, whatever the timing. A second thread fails
the queue if callbacks hold it up for the group's timeout, since they may be waiting for it.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NoReturn

from mpirpc._mpi.transfer.collectives import Collectives
from mpirpc.distributed._access import abandon
from mpirpc.distributed._work import Work, explained
from mpirpc.errors import DeadlineError, MpirpcError

Step = Callable[[], None]
Entry = tuple[str, float | None, Step, Work]

_GUARD_SECONDS = 1.0


class Refusal(MpirpcError):
    """A failure after which the ranks' collectives still pair up, so that the group lives on."""


class OperationQueue:
    def __init__(self, wire: Collectives, who: str) -> None:
        self.failure: str | None = None  # after one, the ranks' collectives no longer pair up
        self._wire, self._who = wire, who
        self._turn = threading.Lock()
        self.release = self._turn.release
        self._queued: collections.deque[Entry] = collections.deque()
        self._busy = False  # set before an entry leaves the queue
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._finishing_since: float | None = None
        self._starting = threading.Lock()

    def take_if_idle(self) -> bool:
        """If this is true, the caller runs one collective, and then calls `release`."""
        return not (self._queued or self._busy or self.failure) and self._turn.acquire(False)

    def run_if_idle(self, name: str, timeout: float | None, step: Step) -> bool:
        if not self.take_if_idle():
            return False
        try:
            self._run(name, timeout, step)
        finally:
            self.release()
        return True

    def fail(self, name: str, error: BaseException, memory: object) -> NoReturn:
        """Record that a collective broke off. MPI may still use its `memory`."""
        abandon((memory, self._wire))
        ours = explained(error, f"{self._who}: {name}")
        self.failure = str(ours) or type(ours).__name__
        raise ours from ours.__cause__

    def submit(self, name: str, timeout: float | None, step: Step, work: QueuedWork) -> None:
        work.queue = self
        if self.is_current():
            self._complete(name, timeout, step, work)
            return
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="mpirpc-collectives", daemon=True
                )
                self._thread.start()
        self._queued.append((name, timeout, step, work))
        self._wakeups.put(True)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def run_until(self, work: Work) -> None:
        """For a callback that waits for a collective queued behind it."""
        for entry in self._drain():
            self._complete(*entry)
            if work.is_completed():
                return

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
        ended = threading.Event()
        guard = threading.Thread(target=self._guard, args=[ended], name="mpirpc-guard", daemon=True)
        guard.start()
        while self._wakeups.get():
            self._busy = True
            for entry in self._drain():
                self._complete(*entry)
                del entry  # its tensors may be large
            self._busy = False
        ended.set()
        guard.join()

    def _guard(self, ended: threading.Event) -> None:
        while not ended.wait(_GUARD_SECONDS):
            since, timeout = self._finishing_since, self._wire.team.timeout
            if since and timeout and time.monotonic() > since + timeout:
                for name, _, _, work in self._drain():
                    self.failure = (
                        f"{self._who}: {name} timed out after {timeout:g} s behind a callback of "
                        "an earlier collective's future. A callback may wait for a later "
                        "collective's Work, but not for its future."
                    )
                    work.finish(DeadlineError(self.failure))

    def _drain(self) -> Iterator[Entry]:
        try:
            while True:
                yield self._queued.popleft()
        except IndexError:
            return

    def _complete(self, name: str, timeout: float | None, step: Step, work: Work) -> None:
        error, is_nested = None, self._finishing_since is not None
        self._finishing_since = None
        try:
            with self._turn:
                self._run(name, timeout, step)
        except BaseException as failure:
            error = failure
        self._finishing_since = time.monotonic()
        work.finish(error)
        if not is_nested:
            self._finishing_since = None

    def _run(self, name: str, timeout: float | None, step: Step) -> None:
        if self.failure is not None:
            raise MpirpcError(
                f"{self._who}: cannot run {name}, because an earlier collective of this group "
                f"failed. Destroy the group and make a new one. The failure was: {self.failure}"
            )
        try:
            self._wire.begin(name, timeout)
            step()
        except Refusal:
            raise
        except BaseException as error:
            self.fail(name, error, step)


class QueuedWork(Work):
    queue: OperationQueue

    def _block(self, seconds: float | None) -> None:
        if self.queue.is_current():
            self.queue.run_until(self)
        if not self._done:
            super()._block(seconds)
