"""An executor's slots on their worker: a thread for each, and with `isolate` a child process.

A slot runs the executor's initializer and then its tasks, so what the initializer sets on its
thread holds for them. A task is an ordinary CALL whose envelope names its slot, and the first such
call makes the slot. The submitter decides all else: see `_executor/slot_keeper.py`.

    TELL_TASK    `mpirpc.cancelled()` turns true for the task, and a coroutine is cancelled
    STOP_TASK    the same, and a child is killed; the answer says whether the slot is gone
    CLOSE_SLOT   the slot ends once its task has; only an isolated slot's end is answered

There is no lock. Receive callbacks append to a slot's queue, and only its thread takes from it. A
submitter sends nothing more to a slot that is going, until it has heard that the slot is gone.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any, cast

from mpirpc._memory.gpu import streams
from mpirpc._mpi import library
from mpirpc._protocol import wire
from mpirpc._protocol.pacing import SECONDS_TO_STOP
from mpirpc._protocol.status import Running
from mpirpc._protocol.wire import Message
from mpirpc._text import log, name_of
from mpirpc.errors import LimitError, MpirpcError, WorkerLostError
from mpirpc.rpc._calls.callee import Callee
from mpirpc.rpc._calls.coroutines import OwnLoop
from mpirpc.rpc._calls.endpoint import Endpoint
from mpirpc.rpc._calls.request import Mailbox, Request
from mpirpc.rpc._children import frames
from mpirpc.rpc._children.child import Child, ChildDiedError
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import Baseline

_SECONDS_BETWEEN_LOOKS = 0.005  # at whether a task that is to stop has ended

Describe = Callable[[Request, object, float], Running]


class Slots:
    """This worker's slots. The `on_` methods are receive callbacks."""

    def __init__(self, endpoint: Endpoint, callee: Callee, describe: Describe) -> None:
        self.endpoint, self.callee, self.describe = endpoint, callee, describe
        self.open: dict[tuple[int, int], _Slot] = {}  # by submitter and number
        callee.on_task, callee.slots = self.on_task, self.open

    def on_task(self, request: Request, label: Any) -> None:
        number, is_initializer, name = label  # the function's name comes only with `isolate`
        if (slot := self.open.get(key := (request.source, number))) is None:
            slot = self.open[key] = _Slot(self, key, is_isolated=name is not None)
            self.endpoint.background_work.add(slot)
            self.endpoint.scheduler.urgent.append((_Slot.start, slot))
        # A slot has what `Callee` uses of a mailbox. The rest is for streams and groups.
        request.function, request.mailbox = name, cast(Mailbox, slot)
        slot.queue.append((request, is_initializer))
        slot.arrival.set()

    def on_tell(self, message: Message) -> None:
        self._tell((message.source, message.call_id))

    def _tell(self, key: tuple[int, int]) -> None:
        if (request := self.callee.unanswered.get(key)) is not None:
            request.is_cancelled = request.is_cancel_due = True
            if (awaited := self.callee.awaited.get(key)) is not None:
                awaited.wake()

    def on_stop(self, message: Message) -> None:
        number, call_id = cast(tuple[int, int], message.envelope.label)
        self._tell(task := (message.source, call_id))
        slot = self.open.get((message.source, number))
        if slot is not None and slot.child is not None:
            slot.child.kill()
        self.endpoint.scheduler.urgent.append((functools.partial(self._stop, slot, task), message))

    def _stop(self, slot: _Slot | None, task: tuple[int, int], message: Message) -> None:
        """On the pool: wait a little for a task's end, and give up its slot if that does not come.

        A thread cannot be killed, so it is left to its task, and a new one takes its place.
        """
        endpoint, end = self.endpoint, time.monotonic() + SECONDS_TO_STOP
        while (request := self.callee.unanswered.get(task)) and (now := time.monotonic()) < end:
            endpoint.scheduler.wait(Latch(), now + _SECONDS_BETWEEN_LOOKS)
        if slot is not None and request is not None and slot.child is None:
            log.warning(
                "%s: the task %s has timed out and runs on, so later tasks run beside it, on a new "
                "thread. Have it check mpirpc.cancelled(), or pass isolate=True to have it killed.",
                endpoint.label,
                name_of(request.target or "that is still being unpickled"),
            )
        is_gone = slot is None or slot.child is not None or request is not None
        if slot is not None and is_gone:
            slot.close()
        self.reply(message, wire.SLOT_GONE if is_gone else 0)

    def on_close(self, message: Message) -> None:
        if (slot := self.open.get((message.source, cast(int, message.envelope.label)))) is not None:
            slot.close(message)
        elif message.call_id:
            self.reply(message)

    def reply(self, message: Message, flags: int = 0) -> None:
        if not self.endpoint.lifetime.is_over:
            self.endpoint.send(message.source, wire.RESULT, message.call_id, b"", None, flags)


class _Slot(BackgroundWork):
    instance = None  # unlike an actor, it has no object

    def __init__(self, slots: Slots, key: tuple[int, int], is_isolated: bool) -> None:
        self._slots, self._key = slots, key
        self._endpoint, self._callee = slots.endpoint, slots.callee
        self.child = Child(self._endpoint) if is_isolated else None
        # Each request stays here until it has run, with whether it is the initializer.
        self.queue: deque[tuple[Request, bool]] = deque()
        self.arrival = Latch()  # what the thread waits for
        self._is_closed = False
        self._closers: deque[Message] = deque()  # the CLOSE_SLOT to answer at its end, if any
        self._loop: OwnLoop | None = None  # from its initializer on
        self._thread = threading.Thread(target=self._run, name="mpirpc-task", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as error:
            self.close()
            problem = f"{self._endpoint.label} cannot start a thread for a task ({error})"
            while self.queue:
                self._fail(self.queue[0][0], LimitError, problem, wire.SLOT_GONE)
                self.queue.popleft()
            self._end()

    def close(self, closer: Message | None = None) -> None:
        """Take this slot out of use. It ends after the requests that it has."""
        if closer is not None and closer.call_id:
            self._closers.append(closer)
        if self._slots.open.get(self._key) is self:
            self._slots.open.pop(self._key, None)
        self._is_closed = True
        self.arrival.set()
        if self not in self._endpoint.background_work:  # it has ended meanwhile
            self._answer_closers()

    def _run(self) -> None:
        streams.begin_thread()
        queue, scheduler, baseline = self.queue, self._endpoint.scheduler, Baseline()
        try:
            while not self._endpoint.lifetime.is_over and (queue or not self._is_closed):
                if not queue:
                    # The next task comes soon after an answer. Polling for it on this thread, as a
                    # caller does, saves the hand-off from the poller.
                    arrival = self.arrival = Latch()
                    if not (queue or self._is_closed):
                        scheduler.wait(arrival, None)
                    continue
                request, is_initializer = queue[0]
                if self.child is not None:
                    self._forward(self.child, request, is_initializer)
                elif is_initializer:
                    self._loop = OwnLoop()
                    baseline.run(self._callee.handle, request)
                else:
                    baseline.run_and_undo(self._callee.handle, request)
                del request
                queue.popleft()
            self._end()
        except SystemExit:  # `shutdown.py` raises this in abandoned handlers as the process exits
            pass
        except BaseException:
            if self._endpoint.lifetime.failure is None:
                traceback.print_exc()
                library.abort(1, "the thread of an executor's slot failed")

    def resolve(self, function: Any) -> Any:
        return function

    def spawn(self, coroutine: Coroutine[Any, Any, None], is_call: bool) -> None:
        """Run a task's coroutine where the initializer ran, or else on the worker's shared loop."""
        if self._loop is None:
            self._callee.coroutines.spawn(coroutine, is_call)
        else:
            self._loop.run(coroutine)

    def _forward(self, child: Child, request: Request, is_initializer: bool) -> None:
        """Have the child run a request, and send on its answer."""
        endpoint, message, name = self._endpoint, request.unread.pop(), request.function
        kind, request.began = frames.CALL if is_initializer else frames.TASK, time.monotonic()
        try:
            if endpoint.spans.tracer is None:
                value, summary = child.forward(message, kind)
            else:
                with endpoint.spans.handling(name, *request.key, message.size()):
                    value, summary = child.forward(message, kind)
            encoded = endpoint.within_limit(value.encoded(), "the result")
        except ChildDiedError as error:
            self.close()
            flags = wire.SLOT_GONE | (0 if error.has_read_call else wire.NEVER_RAN)
            self._fail(request, WorkerLostError, f"{name} failed on {error}", flags)
        except MpirpcError as error:
            self._fail(request, type(error), str(error), 0)
        else:
            self._answer(request, encoded, summary, 0)

    def _fail(self, request: Request, kind: type[Exception], problem: str, flags: int) -> None:
        encoded = self._endpoint.encode(Failure.own(kind, problem), "the exception")
        self._answer(request, encoded, problem, flags)

    def _answer(self, request: Request, encoded: Any, summary: str | None, flags: int) -> None:
        """Send a result, or a failure with its `summary`."""
        self._callee.unanswered.pop(request.key, None)
        if not self._endpoint.lifetime.is_over:
            kind, (data, parts) = wire.RESULT if summary is None else wire.FAILURE, encoded
            self._endpoint.send(
                request.source, kind, request.call_id, data, parts, flags, label=summary
            )

    def _end(self) -> None:
        if self.child is not None:
            self.child.close()
        if self._loop is not None:
            self._loop.close()
        self._endpoint.background_work.discard(self)
        self._answer_closers()

    def _answer_closers(self) -> None:
        with contextlib.suppress(IndexError):
            self._slots.reply(self._closers.popleft())

    @property
    def is_idle(self) -> bool:
        return not (self.queue or self._is_closed)

    def _running(self) -> Request | None:
        """Return the request that the thread runs, unless `Callee` lists it as a coroutine."""
        request = next((request for request, _ in self.queue.copy()), None)
        return None if request is None or request.key in self._callee.awaited else request

    def records(self) -> Iterator[Running]:
        if (request := self._running()) is not None and (function := request.function) is not None:
            yield self._slots.describe(request, function, request.began or time.monotonic())

    def counts(self) -> Mapping[str, int]:
        return {"running_handlers": int(self._running() is not None)}

    def lose(self, rank: int) -> None:
        if rank == self._key[0]:
            self.stop()

    def stop(self) -> None:
        self.close()
        if self.child is not None and self.queue:
            self.child.kill()

    def join(self, seconds: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)
        if self.child is not None:
            self.child.kill()
