"""The life of an executor's tasks, from `submit` until their futures are done.

    submit() --- has futures ---> waiting          on the submitter        on a worker
       |         as arguments        |
       | pickle                      | their results have come
       v <---------------------------+
     queue -------------------> _send ----------- CALL --------------> the slot's thread,
       ^      a slot is free      ^                                       or its child
       |                          +-- the slot is free <-- the answer ------+
       |                                                       |
       |                                                       v
       +-- try again -- _process_outcome <--------------- _on_settled <-- timeout, or lost worker
                           |                     stores the outcome
                           v
                    the future is done

The queue is on the submitter. If tasks were dealt out in advance, a slow one would hold up those
behind it, and a lost worker would take its whole share with it. `_protocol/tasks.py` decides which
task goes where, and `slot_keeper.py` draws the life of a slot.

The price is that a slot is idle from the end of one task until its next arrives. To keep that
short, the executor has no thread of its own: the receive callback for one task's answer sends the
next task, which is pickled already.

A receive callback may not unpickle, so processing an outcome is left to another thread. A thread
that waits in `result` does it for its own task, unless the future has callbacks. The pool does the
rest: at once for a failure or a future with callbacks, and otherwise when no caller is polling.

`_lock` guards the queue, the slots, the unfinished tasks, and each task's fields until it ends.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

import torch

from mpirpc._process.interrupts import (
    atomic_or_fatal,
    came_from_handler,
    interruptible,
    uninterruptible,
)
from mpirpc._protocol import wire
from mpirpc._protocol.status import ExecutorStatus
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import DeadlineError, MpirpcError, SerializationError, WorkerLostError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._executor import inputs
from mpirpc.rpc._executor.deadlocks import RequestKey
from mpirpc.rpc._executor.slot_keeper import SlotKeeper
from mpirpc.rpc._executor.task import RUNNING, Input, Outcome, PickledTask, Task
from mpirpc.rpc._grad.contexts import refuse_context
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.future import Call, PostponedWork
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import local, run_as_callback

_MOST_MISSES = 3  # after so many children that were dead on its arrival, a task counts as crashed


class Retries(NamedTuple):
    """How often a task is tried again."""

    after_loss: int  # of its worker or its child
    after_error: int
    errors: tuple[type[BaseException], ...]


class Dispatcher(BackgroundWork):
    """Sends an executor's tasks, and completes their futures.

    It is in RPC's `background_work` only while it has unfinished tasks. Otherwise RPC would keep it
    alive after the program has dropped the executor.
    """

    def __init__(self, agent: Agent, slots: SlotKeeper, retries: Retries) -> None:
        self._slots, self._queue, self._lock = slots, slots.queue, slots.lock
        slots.on_change, slots.on_failed_start = self._send, self._on_failed_start
        self._agent, self._retries = agent, retries
        self._endpoint, self._pending = agent.endpoint, agent.pending
        self.scheduler, self._lifetime = agent.scheduler, agent.lifetime
        self.on_broken = agent.lifetime.on_broken
        self._unfinished: set[Task] = set()
        self._waiting: dict[Task, inputs.WaitingCall] = {}  # those that need others' results
        self._task_finished = Latch()  # set and replaced when a task ends after `shut_down`
        self._broken: tuple[str, BaseException | None] | None = None  # why, and the cause
        self._is_shut_down = False
        self.finished = 0  # `deadlocks.py` uses this and the next
        self.stalled: dict[RequestKey, int] = {}

    @atomic_or_fatal
    def open(self, initializer: PickledTask | None) -> None:
        with self._lock:
            self._slots.initializer = initializer
            self._slots.start_all()

    def add(self, function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Task:
        """Copy a call, queue it as a task, and return its future."""
        refuse_context("an executor's task")
        task, waiting, needs = Task(self, name_of(function)), None, {}
        if Task in map(type, (*args, *kwargs.values()) if kwargs else args):
            needs = inputs.take_futures(listed := [*args], kwargs)
            args = (*listed,)
        try:
            if needs:
                waiting = inputs.WaitingCall(
                    self._endpoint, (function, args, kwargs or None), len(needs)
                )
            else:
                task.pickled = self._slots.pickle(task.name, function, args, kwargs or None)
        except SerializationError:
            inputs.refuse_futures_of_calls(task.name, (*args, *kwargs.values()))
            raise
        if self._add(task, waiting, needs):
            return task
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        raise self._broken_error() if self._broken else self._lifetime.error()

    @atomic_or_fatal
    def _add(
        self, task: Task, waiting: inputs.WaitingCall | None, needs: Mapping[inputs.Place, Task]
    ) -> bool:
        """Queue a task, or have it wait. Return False if the executor takes no more."""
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
            if waiting is None:
                self._queue.add(task)
                self._send()
            else:
                self._waiting[task] = waiting
        for place, other in needs.items():
            if not other.add_dependent(take := functools.partial(self._on_input, task, place)):
                take(inputs.input_from(other, self._endpoint))
        self.scheduler.caller_polls()
        if len(self._unfinished) > 1:
            # Otherwise a worker that has finished would be idle until the next batch of polls.
            self.scheduler.poll()
        return True

    def _on_input(self, task: Task, place: inputs.Place, given: Input) -> None:
        """Take what another task gives to this one.

        The pool does the rest, so a failure goes down a long chain of tasks without recursion.
        """
        with self._lock:
            if (waiting := self._waiting.get(task)) is None:
                return
            if isinstance(given, BaseException):
                del self._waiting[task]
                self.scheduler.defer(functools.partial(self._finish, task, None), given)
            elif waiting.give(place, given):
                self.scheduler.defer(self._release, task)
        self.scheduler.end_nap()

    def _release(self, task: Task) -> None:
        """On the pool: pickle and queue a task whose inputs have all come."""
        if (waiting := self._waiting.get(task)) is None:
            return
        pickled, error, local.depth = None, None, waiting.depth
        try:
            with torch.set_grad_enabled(waiting.has_grad):
                pickled = self._slots.pickle(task.name, *waiting.complete())
        except BaseException as caught:
            error = caught
        with self._lock:
            if self._waiting.pop(task, None) is None:
                return
            if error is None:
                task.pickled = pickled
                self._queue.add(task)
                self._send()
                return
        self._finish(task, None, error)

    def _send(self) -> None:
        """Send tasks until none is queued or no slot is free. `_lock` must be held."""
        queue, slots = self._queue, self._slots
        if queue.silent and queue.alive <= queue.silent:
            self._fail_later(queue.take_all(), self._silent_error)
        if slots.unstarted and len(queue):
            slots.start_all()
        while (started := queue.start_next()) is not None:
            task, slot = started
            task._state, task.slot, task.tried = RUNNING, slot, (*task.tried, slot.worker)
            task.call_id = slots.send(slot, task.pickled, functools.partial(self._on_settled, task))

    def _on_failed_start(self, worker: int, outcome: Outcome) -> None:
        def break_down(_: None) -> None:
            error, label = self._read(outcome)[1], self._endpoint.workers.label(worker)
            if type(outcome) is Message and outcome.flags & wire.SLOT_GONE:
                self.break_down(str(error), error)
            else:
                self.break_down(f"its initializer raised {error!r} on {label}", error)

        if worker in self._pending.lost:
            self.lose(worker)
        elif not self._lifetime.is_over:
            self.scheduler.defer(break_down, None)

    def _on_settled(self, task: Task, call: Call) -> None:
        """Store the outcome of a try, and choose the thread that will process it."""
        with self._lock:
            slot, task.slot, outcome = task.slot, None, call.outcome
            if slot is None:  # it has been cancelled
                return
            if type(outcome) is not Message and not self._lifetime.is_over:
                self._slots.stop(slot, call.id)
            task.outcome = outcome
            if task.has_callbacks:
                self.hand_to_pool(task)
            elif task.waiters:
                if task.changed is not None:
                    task.changed.set()
            elif type(outcome) is not Message or outcome.kind != wire.RESULT:
                self.hand_to_pool(task)
            else:  # waking the pool now would slow a thread that is submitting, or reading results
                task.postponed = PostponedWork(
                    functools.partial(run_as_callback, self._process_outcome, task)
                )
                self.scheduler.settled.append(task.postponed)

    def hand_to_pool(self, task: Task) -> None:
        self.scheduler.defer(self._process_outcome, task)

    @atomic_or_fatal
    def await_task(self, task: Task, timeout: float | None) -> None:
        """Return once a task is done, or the timeout has run out."""
        deadline = None if timeout is None else time.monotonic() + timeout
        # Unpickling in inference mode would mark the result's tensors, so leave that to the pool.
        may_process = not torch.is_inference_mode_enabled()
        with self._lock:
            task.waiters += may_process
        try:
            while True:
                with self._lock:
                    if (changed := task.changed) is None or changed.done:
                        changed = task.changed = Latch()
                if task.done():
                    return
                if task.outcome is not None:
                    if may_process and not task.has_callbacks:
                        self._process_outcome(task)
                        continue
                    self.hand_to_pool(task)
                if not self.scheduler.wait_in_critical_section(changed, deadline):
                    return
        finally:
            with self._lock:
                task.waiters -= may_process
                if task.outcome is not None:
                    self.hand_to_pool(task)

    def _running_here(self) -> set[RequestKey]:
        """Return the requests by which this rank itself runs tasks. `_lock` must be held."""
        rank = self._endpoint.rank
        tasks = (it for it in self._unfinished if it.slot is not None and it.slot.worker == rank)
        return {(rank, task.call_id) for task in tasks}

    @uninterruptible
    def is_deadlocked(self, key: RequestKey) -> bool:
        """Whether all slots have stalled, with this request in one. It then no longer counts."""
        with self._lock:
            if self._queue.alive != {key[0]} or key not in (running := self._running_here()):
                return False
            # These are in a slot, or their outcome is being read, which may end a wait.
            started = len(self._unfinished) - len(self._queue) - len(self._waiting)
            if not started == len(running) == self._slots.count_on(key[0]):
                return False
            if any(self.stalled.get(each) != self.finished for each in running):
                return False
            del self.stalled[key]  # or the other tasks would raise too
            return True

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
        dependents = task.end(value, error)
        # The reader may wake before this frame ends. If it drops the result, that must free it.
        del outcome, value
        self._announce(task, dependents)

    @interruptible
    def _read(self, outcome: Outcome) -> tuple[Any, BaseException | None]:
        try:
            value, failure = self._pending.try_read(outcome)
            if failure is not None:
                failure.throw()
        except BaseException as error:
            if came_from_handler(error):
                raise
            if not isinstance(error, Exception):  # a SystemExit would end the reader in silence
                return None, SerializationError(f"unpickling a task's result raised {error!r}")
            return None, error.with_traceback(None)
        return value, None

    def _retry_or_fail(
        self, task: Task, outcome: Outcome, error: BaseException
    ) -> BaseException | None:
        """Queue a failed task again and return None, or else return the error that it ends with."""
        is_own, retries = isinstance(outcome, Failure), self._retries
        flags = 0 if isinstance(outcome, Failure) else outcome.flags
        is_lost = isinstance(error, WorkerLostError) and bool(is_own or flags & wire.SLOT_GONE)
        allowed = retries.after_loss if is_lost else 0
        if not (is_lost or is_own) and isinstance(error, retries.errors):
            allowed = retries.after_error
        if not (self._broken or self._lifetime.is_over or task.is_unwanted):
            if flags & wire.NEVER_RAN and task.misses < _MOST_MISSES:
                task.misses, task.tried, allowed = task.misses + 1, task.tried[:-1], len(task.tried)
            if len(task.tried) <= allowed:
                self._queue.add(task, task.tried)
                self._send()
                return None
        workers = ", ".join(map(self._endpoint.workers.label, task.tried))
        tried = f"{task.name} was tried on {workers}"
        if is_lost and is_own:
            error = WorkerLostError(f"{error}. {tried}")
            return self._broken_error(error) if self._broken else error
        if len(task.tried) > 1:
            vars(error).setdefault("__notes__", []).append(tried)
        return error

    def _finish(self, task: Task, value: object, error: BaseException | None) -> None:
        """Complete a task's future, unless that has been done."""
        self._announce(task, task.end(value, error))

    def _announce(self, task: Task, dependents: Sequence[Any] | None) -> None:
        """Pass a task's outcome to its waiters, and to the dependents that `Task.end` returned."""
        if dependents is None:
            return
        task.pickled, task.finisher = None, threading.get_ident()
        try:
            if dependents:
                given = inputs.input_from(task, self._endpoint)
                for take in dependents:
                    take(given)
            task.publish()
        finally:
            with self._lock:
                self._unfinished.discard(task)
                self.finished += 1
                if not self._unfinished:
                    self._endpoint.background_work.discard(self)
                if self._is_shut_down:
                    self._close_if_done()
                    task_finished, self._task_finished = self._task_finished, Latch()
                    task_finished.set()

    def _close_if_done(self) -> None:
        if not self._unfinished:
            self._slots.close()

    @uninterruptible
    def cancel(self, task: Task, even_if_running: bool) -> None:
        with self._lock:
            if task not in self._unfinished or (task.tried and not even_if_running):
                return
            was_unwanted, task.is_unwanted = task.is_unwanted, True
            if (slot := task.slot) is None:
                if not (self._waiting.pop(task, None) or self._queue.withdraw(task, task.tried)):
                    return
            elif self._lifetime.is_over:
                return
            elif not (self._slots.is_isolated and self._slots.stop(slot, task.call_id)):
                if not was_unwanted:
                    self._slots.tell(slot, task.call_id)
                return
            task.slot, task.is_withdrawn = None, True
        self._finish(task, None, None)

    def shut_down(self, wait: bool, cancel: bool) -> None:
        self._refuse_more()
        # From the back, or each task could start just as the one before it is cancelled.
        for task in reversed(self._unstarted() if cancel else []):
            self.cancel(task, even_if_running=False)
        if wait and local.request is not None:
            with self._lock:
                if local.request.key in self._running_here():
                    raise MpirpcError(
                        "a task shuts its own executor down, and would wait for itself. Pass "
                        "wait=False."
                    )
        while wait:
            task_finished, is_waiting = self._others_unfinished()
            if not is_waiting:
                self._slots.wait_until_closed()
                return
            self.scheduler.wait(task_finished, None)

    def on_dropped(self, _: None) -> None:
        """On the pool: let the slots end, since the program has dropped the executor."""
        # A message now would spoil the wave that is about to end the job, and so the slots too.
        if not self._agent.shutdown.is_confirming:
            self._refuse_more()

    @atomic_or_fatal
    def _refuse_more(self) -> None:
        with self._lock:
            self._is_shut_down = True
            self._close_if_done()

    @uninterruptible
    def _unstarted(self) -> list[Task]:
        with self._lock:
            return [*self._queue.fresh(), *self._waiting]

    @uninterruptible
    def _others_unfinished(self) -> tuple[Latch, bool]:
        """Return a latch for the next task's end, and whether there is a task to wait for.

        Tasks that this thread is completing do not count. A future's callback that shuts the
        executor down would otherwise wait for itself.
        """
        with self._lock:
            me = threading.get_ident()
            return self._task_finished, any(task.finisher != me for task in self._unfinished)

    def break_down(self, why: str, cause: BaseException | None = None) -> None:
        """Take no more tasks, and fail those that have not started with BrokenExecutor."""
        with self._lock:
            self._broken = self._broken or (why, cause)
            waiting, self._waiting = self._waiting, {}
            self._fail_later([*self._queue.take_all(), *waiting], self._broken_error)

    def _broken_error(self, cause: BaseException | None = None) -> BrokenExecutor:
        assert self._broken is not None
        error = BrokenExecutor(f"{self._endpoint.label}: the executor is broken: {self._broken[0]}")
        error.__cause__ = self._broken[1] if cause is None else cause
        return error

    def _silent_error(self) -> DeadlineError:
        return DeadlineError(
            f"{self._endpoint.label}: the task did not run, since none of the executor's workers "
            "has answered after a task timed out there. A worker is frozen, or that task holds the "
            "GIL. With isolate=True, such a task is killed."
        )

    def _fail_later(self, tasks: list[Task], make_error: Callable[[], BaseException]) -> None:
        if tasks:
            self.scheduler.defer(functools.partial(self._fail_all, make_error=make_error), tasks)

    def _fail_all(self, tasks: list[Task], make_error: Callable[[], BaseException]) -> None:
        for task in tasks:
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
            self._waiting.clear()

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
            queued = len(self._queue) + len(self._waiting)
            row = ExecutorStatus(queued, len(self._unfinished) - queued)
        yield row

    @uninterruptible
    def counts(self) -> Mapping[str, int]:
        with self._lock:
            return {"queued_tasks": len(self._queue) + len(self._waiting)}
