"""`Task`, the future that `submit` returns, with the dispatcher's state for that task.

It is a real `concurrent.futures.Future`, since `concurrent.futures.wait` and asyncio use that
class's private fields. But it does not use that class's `threading.Condition`, whose methods are
Python code: Ctrl-C between two of their lines leaves the lock held, and every later wait hangs. So
`_condition` is a bare lock, and a thread that waits does so in the dispatcher, where it also polls.

`_condition` guards the step to a final state, and the callbacks, waiters and dependents until then.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NoReturn, Protocol

import torch

from mpirpc._memory.gpu import streams
from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol.tasks import Slot
from mpirpc._protocol.wire import Message
from mpirpc.rpc._executor import deadlocks
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import PostponedWork
from mpirpc.rpc._serialization.packed import Packed
from mpirpc.rpc._serialization.parts import Encoded
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.scheduler import Scheduler
from mpirpc.rpc._threads.thread_state import local

Outcome = Message | Failure  # a Failure here arose on this rank: a timeout, or a lost worker
Input = Packed | BaseException  # what a task gives to its dependents: its result, or their error
# A call that can be sent any number of times: its function's name, its flags, depth and size, and
# its encoding for each device map. The garbage collector stops tracking a plain tuple of atoms.
PickledTask = tuple[str, int, int, int, tuple[Encoded, ...]]

# The standard library's states.
_PENDING, RUNNING = "PENDING", "RUNNING"
_CANCELLED, _FINISHED = "CANCELLED_AND_NOTIFIED", "FINISHED"
_DONE = (_CANCELLED, _FINISHED)


class Owner(Protocol):
    """What a task needs of its `Dispatcher`."""

    scheduler: Scheduler

    def await_task(self, task: Task, timeout: float | None) -> None: ...

    def hand_to_pool(self, task: Task) -> None: ...

    def cancel(self, task: Task, even_if_running: bool) -> None: ...


class _Waiters(dict[Any, Any]):
    """Stands in for the list of the `concurrent.futures.wait` and `as_completed` that watch a task.

    Those sleep where we cannot see it. So a handler lends its slot for as long as it is listed.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def append(self, waiter: Any) -> None:
        if local.request is not None and not isinstance(waiter.event, deadlocks.EventInTask):
            # A waiter does not know its futures, and one that is no task may end the wait. So they
            # are read from our caller's frame. That holds all their locks, so none sets the event.
            waiter.event = deadlocks.EventInTask(sys._getframe(1).f_locals.get("fs", ()))
        self[waiter] = handler = local.handler
        if handler is not None:
            self._scheduler.lend_slot(handler)

    def remove(self, waiter: object) -> None:
        if (handler := self.pop(waiter)) is not None:
            self._scheduler.reclaim_slot(handler)


class Task(concurrent.futures.Future[Any]):
    pickled: PickledTask | None = None  # from when its inputs have come until it is done
    slot: Slot | None = None  # while a try is under way
    call_id = 0  # of its latest try
    outcome: Outcome | None = None  # of that try, until a thread has processed it
    postponed: PostponedWork | None = None  # its entry in the scheduler's queue, if it has one
    tried: tuple[int, ...] = ()  # the worker of each try so far
    misses = 0  # the tries that went to a child that had already died, and so do not count
    waiters = 0  # threads that wait for it, and are able to process its outcome
    changed: Latch | None = None  # to be set when it gets an outcome, and when it is done
    has_callbacks = False  # or dependents; either way, only the pool may process its outcome
    is_unwanted = False  # `cancel` has been called, whether or not that was in time
    is_withdrawn = False  # it is cancelled, or another thread is just marking it so
    finisher = 0  # the id of the thread that completes it, and so runs its callbacks
    on_gpu: Sequence[torch.Tensor] = ()  # its result's GPU memory, which each reader must claim

    _state: Any = _PENDING
    _result: Any = None
    _exception: BaseException | None = None
    _done_callbacks: Any = ()
    _watching: _Waiters | None = None
    _dependents: list[Callable[[Input], object]] | tuple[()] | None = ()  # None once it has ended

    def __init__(self, owner: Owner, name: str) -> None:
        self.dispatcher, self.name = owner, name
        self._condition: Any = threading.RLock()

    @property
    def _waiters(self) -> _Waiters:  # type: ignore[override]
        """Made on demand, since most tasks have none, and each object costs the collector time."""
        if self._watching is None:
            self._watching = _Waiters(self.dispatcher.scheduler)
        return self._watching

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a task's future can be sent only as an argument of submit, at the top level"
        )

    def done(self) -> bool:
        return self._state in _DONE

    def cancelled(self) -> bool:
        return self._state is _CANCELLED

    def cancel(self) -> bool:
        self.dispatcher.cancel(self, even_if_running=True)
        return self.is_withdrawn

    def cancel_unless_started(self) -> None:
        self.dispatcher.cancel(self, even_if_running=False)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state not in _DONE:
            if timeout is None and local.request is not None:
                deadlocks.wait_in_task([self], self._wait)
            else:
                self.dispatcher.await_task(self, timeout)
        if self._state is _CANCELLED:
            raise CancelledError
        if self._state is not _FINISHED:
            raise concurrent.futures.TimeoutError
        return self._exception

    def _wait(self, seconds: float) -> bool:
        self.dispatcher.await_task(self, seconds)
        return self.done()

    @staticmethod
    def wait_in_task(handles: Iterable[object], wait: Callable[[float], bool]) -> bool:
        """Call `wait(deadline)` until it returns True. Raise if the handles' tasks deadlock."""
        return deadlocks.wait_in_task(handles, lambda seconds: wait(time.monotonic() + seconds))

    def result(self, timeout: float | None = None) -> Any:
        try:
            if (error := self.exception(timeout)) is not None:
                raise error
            return self.value()
        finally:
            error = None
            del self  # or the exception's traceback would hold this future, in a cycle

    def take_result(self, timeout: float | None) -> Any:
        """Like `result`, for a task's only reader. The task then no longer keeps the value alive.

        Dropping the task would not do, since the thread that completed it may still hold it.
        """
        result = self.result(timeout)
        self._result, self.on_gpu = None, ()
        return result

    def __await__(self) -> Generator[Any, None, Any]:
        if local.request is None:
            yield from asyncio.wrap_future(self).__await__()
        else:
            yield from deadlocks.await_in_task(self).__await__()
        return self.value()

    def value(self) -> Any:
        """Return the result of a task that `has_result`, for use on this thread."""
        if self.on_gpu:
            streams.claim(self.on_gpu)
        return self._result

    @property
    def has_result(self) -> bool:
        return self._state is _FINISHED and self._exception is None

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if not self._add_callback(fn):
            super().add_done_callback(fn)  # which calls it now

    @uninterruptible
    def _add_callback(self, callback: Callable[[Any], object]) -> bool:
        with self._condition:
            if self._state in _DONE:
                return False
            self._done_callbacks = [*self._done_callbacks, callback]
        self._leave_to_pool()
        return True

    def add_dependent(self, take: Callable[[Input], object]) -> bool:
        """Have `take` called with this task's input for it. Return False if it has ended."""
        with self._condition:
            if self._dependents is None:
                return False
            self._dependents = self._dependents or []
            self._dependents.append(take)
        self._leave_to_pool()
        return True

    def _leave_to_pool(self) -> None:
        self.has_callbacks = True
        if self.outcome is not None:
            self.dispatcher.hand_to_pool(self)

    def end(self, value: object, error: BaseException | None) -> Sequence[Any] | None:
        """Store the outcome, as yet unseen. Return the dependents, or None if it had one."""
        with self._condition:
            dependents, self._dependents = self._dependents, None
            if dependents is not None:
                self._result, self._exception = value, error
        return dependents

    def publish(self) -> None:
        """After `end`, make the future done, and run its callbacks."""
        with self._condition:
            self._state = _CANCELLED if self.is_withdrawn else _FINISHED
            for waiter in self._watching or ():
                if self.is_withdrawn:
                    waiter.add_cancelled(self)
                elif self._exception is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
        if (changed := self.changed) is not None:
            changed.set()
        if self._done_callbacks:
            self._invoke_callbacks()  # type: ignore[attr-defined]
            self._done_callbacks = ()
