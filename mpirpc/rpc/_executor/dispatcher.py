"""The life of an executor's tasks, from `submit` until their futures are done.

    submit()                 on the submitter                          on a worker
       |
       | pickle
       v        a slot is free              CALL
     queue -------------------> _send --------------------------> an ordinary handler
       ^                          ^                                        |
       |                          +----- _on_end <--- RESULT or FAILURE ---+
       |                             frees the slot         |
       |                                                    v
       +-- try again -- _process_outcome <------------ _on_settled <-- timeout, or lost worker
                           |                  stores the outcome
                           v
                    the future is done

The queue is on the submitter, and workers know nothing of executors. If tasks were dealt out in
advance, a slow one would hold up those behind it, and a lost worker would take its whole share with
it. `_protocol/tasks.py` decides which task goes where.

The price is that a worker is idle from the end of one task until its next arrives. To keep that
short, the executor has no thread of its own: the receive callback for one task's answer sends the
next task, which is pickled already. A task's end and its outcome are separate events, because a
task that has timed out still occupies its worker.

A receive callback may not unpickle, so processing an outcome is left to another thread. A thread
that waits in `result` does it for its own task, unless the future has callbacks. The pool does the
rest: at once for a failure or a future with callbacks, and otherwise when no caller is polling.

`_lock` guards the queue, the set of unfinished tasks, and each task's `outcome`, `waiters` and
`changed`.
"""

from __future__ import annotations

import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

import torch

from mpirpc._memory.gpu import streams
from mpirpc._process.interrupts import (
    atomic_or_fatal,
    came_from_handler,
    interruptible,
    uninterruptible,
)
from mpirpc._protocol import wire
from mpirpc._protocol.status import ExecutorStatus
from mpirpc._protocol.tasks import TaskQueue
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import MpirpcError, WorkerLostError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._grad.contexts import refuse_context
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import Args, Call, Kwargs, PostponedWork
from mpirpc.rpc._serialization.codec import Encoded
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import run_as_callback

Outcome = Message | Failure  # a Failure here arose on this rank: a timeout, or a lost worker


class PickledTask(NamedTuple):
    """A call that has been pickled, and can be sent any number of times."""

    model: Call  # is never sent; each try copies its function, flags, depth and size
    encodings: dict[str, Encoded]  # by device map


class Task(concurrent.futures.Future[Any]):
    """The future that `submit` returns, with the dispatcher's state for that task."""

    outcome: Outcome | None = None  # of its latest try, until a thread has processed it
    postponed: PostponedWork | None = None  # its entry in the scheduler's queue, if it has one
    tried: tuple[int, ...] = ()  # the worker of each try so far
    waiters = 0  # threads that wait for it, and are able to process its outcome
    has_callbacks = False
    is_withdrawn = False  # it is cancelled, or another thread is just marking it so
    finisher = 0  # the id of the thread that completes it, and so runs its callbacks
    on_gpu: Sequence[torch.Tensor] = ()  # its result's GPU memory, which each reader must claim

    def __init__(self, dispatcher: Dispatcher, pickled: PickledTask) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self.pickled: PickledTask | None = pickled
        self.changed = Latch()  # set and replaced when it gets an outcome, and when it is done
        # First, so that it runs before the user's.
        super().add_done_callback(dispatcher.wake_waiters)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self.has_callbacks = True
        super().add_done_callback(fn)
        if self.outcome is not None:
            self._dispatcher.hand_to_pool(self)

    def cancel(self) -> bool:
        self._dispatcher.cancel(self)
        return self.is_withdrawn

    def result(self, timeout: float | None = None) -> Any:
        self._dispatcher.await_task(self, timeout)
        if self.on_gpu:
            streams.claim(self.on_gpu)
        try:
            # The base class tests the exception's truth, and one with a `__len__` may be false.
            if (error := super().exception(0)) is not None:
                raise error
            return super().result(0)
        finally:
            error = None
            del self  # or the exception's traceback would hold this future, in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._dispatcher.await_task(self, timeout)
        return super().exception(0)


class Dispatcher(BackgroundWork):
    """Sends an executor's tasks, and completes their futures.

    It is in RPC's `background_work` only while it has unfinished tasks. Otherwise RPC would keep it
    alive after the program has dropped the executor.
    """

    def __init__(
        self,
        agent: Agent,
        queue: TaskQueue[Task],
        retry_on: tuple[type[BaseException], ...],
        timeout: float,
    ) -> None:
        self._queue, self._retry_on, self._timeout = queue, retry_on, timeout
        self._endpoint, self._caller, self._pending = agent.endpoint, agent.caller, agent.pending
        self._scheduler, self._lifetime = agent.scheduler, agent.lifetime
        self.on_broken = agent.lifetime.on_broken
        # A task is pickled once for each distinct device map. These are one worker for each map.
        self._pickled_for = {self._caller.device_map(rank): rank for rank in sorted(queue.alive)}
        self._lock = threading.RLock()
        self._unfinished: set[Task] = set()
        self._task_finished = Latch()  # set and replaced when a task ends after `shut_down`
        self._broken: tuple[str, BaseException | None] | None = None  # why, and the cause
        self._is_shut_down = False

    def add(self, function: object, args: Args, kwargs: Kwargs) -> Task:
        """Pickle a call, queue it as a task, and return its future."""
        refuse_context("an executor's task")
        encodings = {}
        for device_map, rank in self._pickled_for.items():
            model = self._caller.new_call(rank, function, timeout=0)
            encodings[device_map] = self._caller.encode(model, args, kwargs, copy=True, shared=None)
        task = Task(self, PickledTask(model, encodings))
        if self._add(task):
            return task
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        raise self._broken_error() if self._broken else self._lifetime.error()

    @atomic_or_fatal
    def _add(self, task: Task) -> bool:
        """Queue a task. Return False if the executor takes no more."""
        with self._lock:
            if not self._unfinished:
                self._endpoint.background_work.add(self)
                # Catch up with the workers that were lost while RPC did not know of this object.
                for rank in self._queue.alive.intersection(self._pending.lost.copy()):
                    self.lose(rank)
            if self._broken or self._is_shut_down or self._lifetime.is_over:
                if not self._unfinished:
                    self._endpoint.background_work.discard(self)
                return False
            self._unfinished.add(task)
            self._queue.add(task)
            self._send()
        self._scheduler.caller_polls()
        if len(self._unfinished) > 1:
            # Otherwise a worker that has finished would be idle until the next batch of polls.
            self._scheduler.poll()
        return True

    @atomic_or_fatal
    def open(self, workers: Sequence[int]) -> None:
        """Begin to send tasks to these workers."""
        with self._lock:
            self._queue.open(workers)
            self._send()

    def _send(self) -> None:
        """Send tasks until none is queued or no slot is free. `_lock` must be held."""
        while (started := self._queue.start_next()) is not None:
            task, worker = started
            if not task.tried:
                task.set_running_or_notify_cancel()
            task.tried += (worker,)
            assert task.pickled is not None
            model, encodings = task.pickled
            call = self._caller.new_call(worker, model.function, self._timeout)
            call.flags, call.depth, call.size = model.flags, model.depth, model.size
            call.on_settled = functools.partial(self._on_settled, task)
            self._pending.listeners[call.id] = functools.partial(self._on_end, worker)
            self._caller.send_now(call, encodings[self._caller.device_map(worker)])

    def _on_end(self, worker: int, _: Message) -> None:
        """The receive callback for a task's answer, even one that comes after its timeout."""
        with self._lock:
            self._queue.free(worker)
            self._send()

    def _on_settled(self, task: Task, call: Call) -> None:
        """Store the outcome of a try, and choose the thread that will process it."""
        with self._lock:
            task.outcome = call.outcome
            if task.waiters and not task.has_callbacks:
                self.wake_waiters(task)
            elif task.has_callbacks or getattr(call.outcome, "kind", None) != wire.RESULT:
                self.hand_to_pool(task)
            else:  # waking the pool now would slow a thread that is submitting, or reading results
                postponed = PostponedWork(
                    functools.partial(run_as_callback, self._process_outcome, task)
                )
                self._scheduler.settled.append(postponed)
                task.postponed = postponed

    def hand_to_pool(self, task: Task) -> None:
        self._scheduler.defer(self._process_outcome, task)

    def wake_waiters(self, task: Any) -> None:
        with self._lock:
            changed, task.changed = task.changed, Latch()
        changed.set()

    def await_task(self, task: Task, timeout: float | None) -> None:
        """Return once a task is done, or the timeout has run out."""
        if not task.done():
            self._await(task, None if timeout is None else time.monotonic() + timeout)

    @atomic_or_fatal
    def _await(self, task: Task, deadline: float | None) -> None:
        # Unpickling in inference mode would mark the result's tensors, so leave that to the pool.
        may_process = not torch.is_inference_mode_enabled()
        with self._lock:
            if may_process:
                task.waiters += 1
        try:
            while True:
                changed = task.changed
                if may_process and task.outcome is not None and not task.has_callbacks:
                    self._process_outcome(task)
                elif task.done() or not self._wait(task, changed, deadline):
                    return
        finally:
            with self._lock:
                if may_process:
                    task.waiters -= 1
                if task.outcome is not None:
                    self.hand_to_pool(task)

    def _wait(self, task: Task, changed: Latch, deadline: float | None) -> bool:
        # The outcome may have been left to this waiter, just before the future got a callback.
        if task.outcome is not None:
            self.hand_to_pool(task)
        return self._scheduler.wait(changed, deadline)

    def _process_outcome(self, task: Task) -> None:
        """Unpickle the outcome of a try, and then complete the task's future or queue it again.

        The outcome is taken from the task only after it has been read. So a signal's exception
        during the reading loses nothing. Two threads may both read it, and the first to take it
        goes on.
        """
        if (outcome := task.outcome) is None:
            return
        value, error = self._read(outcome)
        with self._lock:
            if task.outcome is not outcome:
                return
            task.outcome = None
            if task.postponed is not None:
                task.postponed.future = None
            if error is not None and (error := self._retry_or_fail(task, outcome, error)) is None:
                return
        if type(outcome) is Message:
            task.on_gpu = outcome.on_gpu
        del outcome
        self._finish(task, value, error)

    @interruptible
    def _read(self, outcome: Outcome) -> tuple[Any, BaseException | None]:
        try:
            value, failure = self._pending.try_read(outcome)
            if failure is not None:
                failure.throw()
        except BaseException as error:
            if came_from_handler(error):
                raise
            return None, error.with_traceback(None)
        return value, None

    def _retry_or_fail(
        self, task: Task, outcome: Outcome, error: BaseException
    ) -> BaseException | None:
        """Queue a failed task again and return None, or else return the error that it ends with."""
        is_own = isinstance(outcome, Failure)
        is_lost = is_own and isinstance(error, WorkerLostError)
        may_retry = is_lost or (not is_own and isinstance(error, self._retry_on))
        is_working = not (self._broken or self._lifetime.is_over)
        if may_retry and is_working and self._queue.retry(task, task.tried):
            self._send()
            return None
        if not may_retry and len(task.tried) == 1:
            return error
        assert task.pickled is not None
        workers = ", ".join(map(self._endpoint.workers.label, task.tried))
        tried = f"{name_of(task.pickled.model.function)} was tried on {workers}"
        if not is_lost:
            vars(error).setdefault("__notes__", []).append(tried)
            return error
        error = WorkerLostError(f"{error}. {tried}")
        return self._broken_error(error) if self._broken else error

    def _finish(self, task: Task, value: object, error: BaseException | None) -> None:
        task.pickled, task.finisher = None, threading.get_ident()
        try:
            if error is None:
                task.set_result(value)
            else:
                task.set_exception(error)
        finally:
            self._forget(task)

    def _forget(self, task: Task) -> None:
        with self._lock:
            self._unfinished.discard(task)
            if not self._unfinished:
                self._endpoint.background_work.discard(self)
            if self._is_shut_down:
                task_finished, self._task_finished = self._task_finished, Latch()
                task_finished.set()

    @uninterruptible
    def cancel(self, task: Task) -> None:
        with self._lock:
            if not self._queue.withdraw(task):
                return
            task.is_withdrawn = True
        task.pickled, task.finisher = None, threading.get_ident()
        try:
            concurrent.futures.Future.cancel(task)
        finally:
            task.set_running_or_notify_cancel()  # this is what wakes `concurrent.futures.wait`
            self._forget(task)

    def shut_down(self, wait: bool, cancel: bool) -> None:
        self._is_shut_down = True
        if cancel:
            # From the back, or each task could start just as the one before it is cancelled.
            for task in reversed(self._fresh()):
                self.cancel(task)
        while wait:
            task_finished, is_waiting = self._others_unfinished()
            if not is_waiting:
                return
            self._scheduler.wait(task_finished, None)

    @uninterruptible
    def _fresh(self) -> list[Task]:
        with self._lock:
            return self._queue.fresh()

    @uninterruptible
    def _others_unfinished(self) -> tuple[Latch, bool]:
        """Return a latch for the next task's end, and whether there is a task to wait for.

        Tasks that this thread is completing do not count. A future's callback that shuts the
        executor down would otherwise wait for itself.
        """
        with self._lock:
            me = threading.get_ident()
            return self._task_finished, any(task.finisher != me for task in self._unfinished)

    @uninterruptible
    def break_down(self, why: str, cause: BaseException | None = None) -> None:
        """Take no more tasks, and fail the queued ones with BrokenExecutor."""
        with self._lock:
            self._broken = self._broken or (why, cause)
            fail = functools.partial(self._fail_all, make_error=self._broken_error)
            self._scheduler.defer(fail, self._queue.take_all())

    def _broken_error(self, cause: BaseException | None = None) -> BrokenExecutor:
        assert self._broken is not None
        error = BrokenExecutor(f"{self._endpoint.label}: the executor is broken: {self._broken[0]}")
        error.__cause__ = self._broken[1] if cause is None else cause
        return error

    def _fail_all(self, tasks: list[Task], make_error: Callable[[], BaseException]) -> None:
        for task in tasks:
            if not task.done():
                self._finish(task, None, make_error())

    def lose(self, rank: int) -> None:
        with self._lock:
            if rank not in self._queue.alive:
                return
            self._queue.lose(rank)
            if self._queue.alive:
                self._send()  # a retry may have been waiting for that very worker
            else:
                lost = f"{self._endpoint.workers.label(rank)} {self._pending.lost[rank]}"
                self.break_down(f"no worker is left, since {lost}")

    def stop(self) -> None:
        with self._lock:
            self._queue.take_all()

    def join(self, seconds: float) -> None:
        for task in self._unfinished.copy():
            self._process_outcome(task)
        self._fail_all([*self._unfinished.copy()], self._ended)

    def _ended(self) -> MpirpcError:
        return MpirpcError(f"{self._endpoint.label}: RPC {self._lifetime.ending} before a task ran")

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    @property
    def may_read_streams(self) -> bool:
        return not self.is_idle

    def records(self) -> Iterator[ExecutorStatus]:
        with self._lock:
            queued = len(self._queue)
            row = ExecutorStatus(queued, len(self._unfinished) - queued)
        yield row

    @uninterruptible
    def counts(self) -> Mapping[str, int]:
        with self._lock:
            return {"queued_tasks": len(self._queue)}
