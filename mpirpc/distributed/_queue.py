"""Runs one group's collectives in the order of their calls, and records when the group fails.

MPI matches collectives by their order, so every rank must run them in the same order, whatever the
timing of its threads. There are three cases:

- A blocking call on an idle queue runs on the caller's thread, which saves two hand-offs.
- Any other call is queued for the queue's thread.
- A collective that a future's callback starts, as PowerSGD's hook does, runs at once on the queue's
  thread, ahead of those that are queued. If it were appended, its place would depend on how far the
  main thread had got, which differs between ranks. For the same reason the queue counts as busy
  while callbacks run.

A callback that waits for a later collective's future would block the queue for ever. So a second
thread, the guard, fails the queued collectives once callbacks have run for the group's timeout.

`_running` is held while a collective runs, and `_starting` guards the start of the thread.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import NoReturn

from mpirpc._memory import quarantine
from mpirpc._mpi.transfer import failures
from mpirpc._mpi.transfer.collectives import Collectives
from mpirpc._process.interrupts import uninterruptible
from mpirpc.distributed._work import Work
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError

Action = Callable[..., None]  # runs one collective
Entry = tuple[str, Action, Work]  # the first is the collective's name

_GUARD_SECONDS = 1.0  # between two looks of the guard


class GroupState:
    """Whether a group has failed. After that its ranks' operations no longer pair up.

    There is no lock: the fields only ever change from sound to failed.
    """

    def __init__(self, transport: Collectives, who: str) -> None:
        self.who = who
        self.failure: str | None = None  # the first failure; no collective may run after it
        # Whether sends and receives are refused too. They outlive a collective that only timed out,
        # or that lost a rank.
        self.stops_messages = False
        self._is_for_loss = False  # the first failure was the loss of a rank
        self._transport = transport

    @uninterruptible
    def fail(self, name: str, error: BaseException) -> BaseException:
        """Record that an operation has failed, tell the other ranks, and return what to raise."""
        title = f"{self.who}: {name}"
        ours = failures.explained(error, self._transport.team, name)
        is_urgent = not failures.is_waited_out(ours)
        if self.failure is None:
            self._is_for_loss = isinstance(ours, WorkerLostError)
            is_ours = isinstance(ours, MpirpcError)
            self.failure = str(ours) if is_ours else f"{title} was stopped by {ours!r}"
        if is_urgent and not self._transport.aborted:
            self.stops_messages = self._transport.aborted = True
        self._transport.notices.send(is_urgent)
        return ours

    def refuse(self, name: str) -> NoReturn:
        """Raise the error for an operation on a group that has failed."""
        kind = "operation" if self.stops_messages else "collective"
        raise (WorkerLostError if self._is_for_loss else MpirpcError)(
            f"{self.who}: cannot run {name}, because an earlier {kind} of this group failed. "
            f"Destroy the group and make a new one. The failure was: {self.failure}"
        )


class OperationQueue:
    def __init__(self, transport: Collectives, state: GroupState) -> None:
        # While `entries` is empty and `is_busy` is false, a caller may use `run` itself.
        self.entries: collections.deque[Entry] = collections.deque()
        self.is_busy = False  # set before an entry leaves the queue
        self._transport, self._state = transport, state
        self._running = threading.RLock()  # reentrant, since a signal's handler may call the group
        # The collective that is running. It is set before the start and cleared after the end, so
        # whatever line an exception comes at, the next call sees that one was left unfinished.
        self._unfinished: tuple[Action, tuple[object, ...]] | None = None
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # False tells the thread to end
        self._thread: threading.Thread | None = None
        self._finishing_since: float | None = None  # when the callbacks that are running began
        self._starting = threading.Lock()

    def run(self, name: str, action: Action, *arguments: object) -> None:
        """Run a collective on this thread. `action` and its arguments hold all of its memory."""
        with self._running:
            if self._state.failure is not None:
                self._state.refuse(name)
            if self._unfinished is not None:
                raise self._state.fail(name, self._overlap(name))
            try:
                self._unfinished = action, arguments
                action(*arguments)
                self._unfinished = None
            except failures.Refusal:
                self._unfinished = None
                raise
            except BaseException as error:
                quarantine.leak((action, arguments, self._transport))
                ours = self._state.fail(name, error)
                self._unfinished = None
                raise ours from ours.__cause__

    def _overlap(self, name: str) -> MpirpcError:
        return MpirpcError(
            f"{self._state.who}: cannot run {name} in the middle of another collective of its "
            "group, as from a signal handler. Destroy the group and make a new one."
        )

    def submit(self, name: str, action: Action, work: QueuedWork) -> None:
        """Queue a collective, whose end will finish `work`. From a callback, run it at once."""
        work.queue = self
        if self.is_current():
            self._complete(name, action, work)
            return
        try:
            with self._starting:
                if self._thread is None:
                    thread = threading.Thread(
                        target=self._serve, name="mpirpc-collectives", daemon=True
                    )
                    thread.start()
                    self._thread = thread
            self.entries.append((name, action, work))
            self._wakeups.put(True)
        except BaseException as error:
            self._state.fail(name, error)
            raise

    def is_current(self) -> bool:
        """Return whether this is the queue's thread, where the callbacks of futures run."""
        return threading.current_thread() is self._thread

    def run_until(self, work: Work) -> None:
        """Run queued collectives until `work` is done, for a callback that waits for it."""
        for entry in self._drain():
            self._complete(*entry)
            if work.is_completed():
                return

    def close(self) -> None:
        """Wait for the collectives that were started. The group's timeout bounds each of them."""
        if self.is_current():
            raise MpirpcError(
                f"{self._state.who}: a future's callback cannot destroy its own group"
            )
        self._wakeups.put(False)
        with self._running:
            # If we hold the lock during a collective, this is a signal's handler that has
            # interrupted it. The queue's thread could not get the lock, so joining it would hang.
            is_in_collective = self._unfinished is not None
        if is_in_collective:
            quarantine.leak((self._unfinished, self._transport))
            self._state.fail("a collective", MpirpcError("its group was destroyed under it"))
        elif self._thread is not None:
            self._thread.join()

    def _serve(self) -> None:
        ended = threading.Event()
        guard = threading.Thread(target=self._guard, args=[ended], name="mpirpc-guard", daemon=True)
        guard.start()
        while self._wakeups.get():
            self.is_busy = True
            for entry in self._drain():
                self._complete(*entry)
                del entry  # its tensors may be large
            self.is_busy = False
        self._wakeups.put(False)  # an exception in `submit` may have left a second thread
        ended.set()
        guard.join()

    def _guard(self, ended: threading.Event) -> None:
        """Fail the queued collectives if callbacks have held up the queue for the whole timeout."""
        while not ended.wait(_GUARD_SECONDS):
            since, timeout = self._finishing_since, self._transport.team.timeout
            if since and timeout and time.monotonic() > since + timeout:
                for name, _, work in self._drain():
                    self._state.failure = (
                        f"{self._state.who}: {name} timed out after {timeout:g} s behind a "
                        "callback of an earlier collective's future. A callback may wait for a "
                        "later collective's Work, but not for its future."
                    )
                    work.finish(DeadlineError(self._state.failure))

    def _drain(self) -> Iterator[Entry]:
        try:
            while True:
                yield self.entries.popleft()
        except IndexError:
            return

    def _complete(self, name: str, action: Action, work: Work) -> None:
        """Run a collective and finish its work, which runs the callbacks of its future."""
        error, is_nested = None, self._finishing_since is not None
        self._finishing_since = None
        try:
            work.adopt_device()
            self.run(name, action)
        except BaseException as failure:
            error = failure
        self._finishing_since = time.monotonic()
        work.finish(error)
        if not is_nested:
            self._finishing_since = None


class QueuedWork(Work):
    """The handle of a queued collective. A wait for it from a callback runs the queue itself."""

    queue: OperationQueue

    def _block(self, seconds: float | None) -> None:
        if self.queue.is_current():
            self.queue.run_until(self)
        if not self._done:
            super()._block(seconds)
