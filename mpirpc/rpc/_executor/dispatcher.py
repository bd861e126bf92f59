"""An executor's tasks, from `submit` until their futures are done.

The route that hears a task end sends that worker its next one, so no thread is woken in between.
A thread that waits in `result` completes its own future, unless that has callbacks. The pool
completes the others: at once if they have callbacks or have failed, and otherwise when no caller is
polling. `_lock` guards the queue, and each task's `outcome` and `changed`.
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

Outcome = Message | Failure  # a Failure is of this rank's making: a timeout, or a lost worker


class PickledTask(NamedTuple):
    """A call that has been pickled, and can be sent any number of times."""

    model: Call
    encodings: dict[str, Encoded]  # by device map


class Task(concurrent.futures.Future[Any]):
    outcome: Outcome | None = None  # of its last try, until a thread has dealt with that
    postponed: PostponedWork | None = None  # the pool's turn at that
    tried: tuple[int, ...] = ()
    waiters = 0  # that will deal with it
    has_callbacks = False
    finisher = 0  # the thread that runs its callbacks
    on_gpu: Sequence[torch.Tensor] = ()

    def __init__(self, dispatcher: Dispatcher, pickled: PickledTask) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self.pickled: PickledTask | None = pickled
        self.changed = Latch()  # set, and replaced, when it has an outcome and when it is done
        super().add_done_callback(dispatcher.wake_waiters)  # before any of the user's

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self.has_callbacks = True
        super().add_done_callback(fn)
        if self.outcome is not None:
            self._dispatcher.hand_to_pool(self)

    def cancel(self) -> bool:
        self._dispatcher.cancel(self)
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        self._dispatcher.await_task(self, timeout)
        if self.on_gpu:
            streams.claim(self.on_gpu)
        try:
            return super().result(0)
        finally:
            del self  # its exception's traceback would hold it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._dispatcher.await_task(self, timeout)
        return super().exception(0)


class Dispatcher(BackgroundWork):
    """It is one of RPC's background_work only while it has tasks, so that it can be dropped."""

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
        self._task_finished = Latch()  # set, and replaced, when a task finishes after `shutdown`
        self._broken: tuple[str, BaseException | None] | None = None
        self._is_shut_down = False

    def add(self, function: object, args: Args, kwargs: Kwargs) -> Task:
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
        with self._lock:
            if not self._unfinished:
                self._endpoint.background_work.add(self)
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
        with self._lock:
            self._queue.open(workers)
            self._send()

    def _send(self) -> None:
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
        with self._lock:
            self._queue.free(worker)
            self._send()

    def _on_settled(self, task: Task, call: Call) -> None:
        with self._lock:
            task.outcome = call.outcome
            if task.waiters and not task.has_callbacks:
                self.wake_waiters(task)
            elif task.has_callbacks or getattr(call.outcome, "kind", None) != wire.RESULT:
                self.hand_to_pool(task)
            else:  # waking the pool would slow a thread that is submitting, or reading results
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
        if not task.done():
            self._await(task, None if timeout is None else time.monotonic() + timeout)

    @atomic_or_fatal
    def _await(self, task: Task, deadline: float | None) -> None:
        may_process = not torch.is_inference_mode_enabled()  # which would mark the result's tensors
        with self._lock:
            task.waiters += may_process
        try:
            while True:
                changed = task.changed
                if may_process and task.outcome is not None and not task.has_callbacks:
                    self._process_outcome(task)
                elif task.done() or not self._wait(task, changed, deadline):
                    return
        finally:
            with self._lock:
                task.waiters -= may_process
                if task.outcome is not None:
                    self.hand_to_pool(task)

    def _wait(self, task: Task, changed: Latch, deadline: float | None) -> bool:
        if task.outcome is not None:  # a callback came after it was left to the waiter
            self.hand_to_pool(task)
        return self._scheduler.wait(changed, deadline)

    def _process_outcome(self, task: Task) -> None:
        """It may be read twice, so that a signal's exception loses nothing."""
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
        """The error that ends the task, or None if it is to be tried again."""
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
        task.pickled, task.finisher = None, threading.get_ident()
        try:
            concurrent.futures.Future.cancel(task)
        finally:
            task.set_running_or_notify_cancel()  # which is what `concurrent.futures.wait` hears
            self._forget(task)

    def shut_down(self, wait: bool, cancel: bool) -> None:
        self._is_shut_down = True
        if cancel:
            for task in reversed(self._fresh()):  # from the end, or each would start in its turn
                self.cancel(task)
        while wait:
            task_finished, is_waiting = self._others_unfinished()
            wait = is_waiting and self._scheduler.wait(task_finished, None)

    @uninterruptible
    def _fresh(self) -> list[Task]:
        with self._lock:
            return self._queue.fresh()

    @uninterruptible
    def _others_unfinished(self) -> tuple[Latch, bool]:
        """A callback that shuts the executor down cannot wait for its own task."""
        with self._lock:
            me = threading.get_ident()
            return self._task_finished, any(task.finisher != me for task in self._unfinished)

    @uninterruptible
    def break_down(self, why: str, cause: BaseException | None = None) -> None:
        with self._lock:
            self._broken = self._broken or (why, cause)
            self._scheduler.defer(self._fail_all, (self._queue.take_all(), self._broken_error))

    def _broken_error(self, cause: BaseException | None = None) -> BrokenExecutor:
        assert self._broken is not None
        error = BrokenExecutor(f"{self._endpoint.label}: the executor is broken: {self._broken[0]}")
        error.__cause__ = cause or self._broken[1]
        return error

    def _fail_all(self, terms: tuple[list[Task], Callable[[], BaseException]]) -> None:
        for task in terms[0]:
            if not task.done():
                self._finish(task, None, terms[1]())

    def lose(self, rank: int) -> None:
        with self._lock:
            if rank not in self._queue.alive:
                return
            self._queue.lose(rank)
            if self._queue.alive:
                self._send()  # a task may have been waiting for that worker
            else:
                lost = f"{self._endpoint.workers.label(rank)} {self._pending.lost[rank]}"
                self.break_down(f"no worker is left, since {lost}")

    def stop(self) -> None:
        with self._lock:
            self._queue.take_all()

    def join(self, seconds: float) -> None:
        for task in self._unfinished.copy():
            self._process_outcome(task)
        self._fail_all(([*self._unfinished.copy()], self._ended))

    def _ended(self) -> MpirpcError:
        return MpirpcError(f"{self._endpoint.label}: RPC {self._lifetime.ending} before a task ran")

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def records(self) -> Iterator[ExecutorStatus]:
        with self._lock:
            queued = len(self._queue)
            row = ExecutorStatus(queued, len(self._unfinished) - queued)
        yield row

    @uninterruptible
    def counts(self) -> Mapping[str, int]:
        with self._lock:
            return {"queued_tasks": len(self._queue)}
