"""A stream on the worker that reads it.

Items wait in a queue as messages, and the reader unpickles each one as it takes it. If an exception
such as Ctrl-C's stops a `next`, the item is put back, so none is lost.

The user holds a `Stream`, and RPC holds only its `_StreamReceiver`. So a Stream that is dropped can
be finalized, which closes the generator.

There is no lock. Receive callbacks only append to the queue, and there is one reader at a time.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mpirpc._process.interrupts import atomic_or_fatal, came_from_handler, uninterruptible
from mpirpc._protocol import wire
from mpirpc._protocol.status import Waiting
from mpirpc._protocol.stream import ConsumerWindow
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import DeadlineError, MpirpcError, WorkerLostError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._api import check_call
from mpirpc.rpc._grad.contexts import refuse_context
from mpirpc.rpc._handles.failure import Failure
from mpirpc.rpc._handles.finalizers import do_nothing, finalizer_in
from mpirpc.rpc._handles.future import UNSET, Args, Call, Kwargs, call_soon_on, refuse_own_turn
from mpirpc.rpc._handles.rref import Address, RRef
from mpirpc.rpc._serialization.parts import Encoded
from mpirpc.rpc._streams.producer import StreamOpener
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import current_request, run_as_callback
from mpirpc.rpc._workers import Worker

AHEAD = 8


class _StreamReceiver(BackgroundWork):
    """The part of a stream that RPC holds: its call, and the messages that have arrived."""

    def __init__(self, agent: Agent, call: Call, ahead: int) -> None:
        self.agent, self.call, self.name = agent, call, name_of(call.function)
        self._endpoint, self._pending = agent.endpoint, agent.pending
        self.queue: deque[Message | Failure | None] = deque()  # a None in it marks a closed stream
        self.window, self.on_broken = ConsumerWindow(ahead), agent.lifetime.on_broken
        self.wake: Callable[[], object] | None = None  # wakes the reader, while it is waiting
        self.waiting_since = 0.0
        self.is_waiting_thread = False  # the reader that waits is a thread, not an asyncio task
        self.is_read_by_generator = False  # that thread is running another stream's generator
        self.is_closed = False

    @uninterruptible
    def open(self, encoded: Encoded) -> None:
        call = self.call
        if not self._send_call(encoded):
            raise DeadlineError(
                f"{self._endpoint.label}: RPC ran for more than its timeout of {call.timeout:g} s: "
                f"the stream of {self.name} was held back by calls that have yet to start "
                "(max_calls_in_flight in Options)"
            )
        if not self.is_closed:
            self._endpoint.background_work.add(self)
        if call.to in self._pending.lost:
            self.lose(call.to)
        elif self.agent.lifetime.is_over:
            self.stop()

    @atomic_or_fatal
    def _send_call(self, encoded: Encoded) -> bool:
        """Send the call that starts the generator. Return False if no credit came in time."""
        call, caller = self.call, self.agent.caller
        flags = 0 if call.depth else caller.window.pay(call)
        if flags is None:
            return False
        call.flags |= flags
        call.deadline = None  # the timeout is for each item, and the reader watches that
        self._pending.listeners[call.id] = self.on_message
        caller.send_now(call, encoded)
        # A graceful shutdown waits for every pending call, but must not wait for a paused stream.
        self._pending.calls.pop(call.id, None)
        return True

    def on_message(self, message: Message | Failure) -> None:
        if self.is_closed:
            if type(message) is Message and message.kind == wire.STATE:
                self._pending.on_dropped(self.call)
            return
        self.queue.append(message)
        if (wake := self.wake) is not None:
            wake()

    @atomic_or_fatal
    def send_taken(self) -> None:
        count = self.window.next_report().to_bytes(8, "little")
        self._endpoint.post(self.call.to, wire.TAKEN, self.call.id, count)

    @uninterruptible
    def close(self, _: None = None) -> None:
        if not self.is_closed:
            self.is_closed, self.queue, self.call.address = True, deque([None]), None
            self._endpoint.background_work.discard(self)
            self._cancel_call()
            if (wake := self.wake) is not None:
                wake()

    @atomic_or_fatal
    def _cancel_call(self) -> None:
        # The listener stays until the callee has answered, or has dropped the call.
        if self.call.to in self._pending.lost:
            self._pending.listeners.pop(self.call.id, None)
        elif self.call.id in self._pending.listeners:
            self._endpoint.post(self.call.to, wire.CANCEL, self.call.id)
        if self._endpoint.spans.tracer is not None:
            self._endpoint.spans.settled(self.call, None)

    def timeout_error(self) -> DeadlineError:
        return DeadlineError(
            f"{self._endpoint.label}: RPC ran for more than its timeout of {self.call.timeout:g} "
            f"s: item {self.window.count} of {self.name} has not come from "
            f"{self.agent.workers.label(self.call.to)}"
        )

    def lose(self, rank: int) -> None:
        if rank == self.call.to:
            lost = f"{self.agent.workers.label(rank)} {self._pending.lost[rank]}"
            text = f"{self._endpoint.label}: {lost}, so the stream of {self.name} failed"
            self.on_message(Failure.own(WorkerLostError, text))

    def stop(self) -> None:
        text = f"RPC {self.agent.lifetime.ending}, which closed the stream of {self.name}"
        self.call.address = None
        self.on_message(Failure.own(MpirpcError, text))

    @property
    def is_idle(self) -> bool:
        return not self.is_waiting_thread

    @property
    def may_read_streams(self) -> bool:
        return self.is_waiting_thread and not self.is_read_by_generator

    def records(self) -> Iterator[Waiting]:
        if self.wake is not None:
            to, seconds = self.call.to, time.monotonic() - self.waiting_since
            yield Waiting(
                to, self.agent.workers.label(to), f"the stream of {self.name}", seconds, 1
            )

    def counts(self) -> Mapping[str, int]:
        return {"streams": 1}


class Stream:
    """The items of a remote generator, for `for` or `async for`. One reader at a time."""

    _is_reading = False
    _release: Callable[[], object] = do_nothing
    __del__ = finalizer_in("_release")

    def __init__(self, receiver: _StreamReceiver) -> None:
        # When this dies, have the pool close the receiver. That is what `Scheduler.defer` does,
        # spelled so that the finalizer runs no Python code.
        task = (functools.partial(run_as_callback, receiver.close), None)
        self._receiver = receiver
        self._release = functools.partial(receiver.agent.scheduler.urgent.append, task)

    def __reduce__(self) -> Any:
        raise TypeError("a stream cannot be sent: open it on the worker that is to read it")

    def __repr__(self) -> str:
        receiver = self._receiver
        return f"Stream({receiver.name}, from={receiver.agent.workers.all[receiver.call.to].name})"

    def __iter__(self) -> Stream:
        return self

    def __aiter__(self) -> Stream:
        return self

    def __next__(self) -> Any:
        if self._is_reading:
            raise self._has_reader()
        receiver, message = self._receiver, None
        count = receiver.window.count
        try:
            self._is_reading = True
            if not receiver.queue:
                self._wait(receiver)
            return self._take(receiver, message := receiver.queue[0], StopIteration)
        except BaseException:
            self._put_back(receiver, message, count)
            raise

    def _wait(self, receiver: _StreamReceiver) -> None:
        call, latch = receiver.call, Latch()
        if call.address is not None:
            refuse_own_turn(call.address, receiver.name)
        request = current_request()
        receiver.is_read_by_generator = request is not None and request.stream_listener is not None
        receiver.waiting_since = now = time.monotonic()
        receiver.wake, receiver.is_waiting_thread = latch.set, True
        deadline = now + call.timeout if call.timeout else None
        while not receiver.queue:
            if not (receiver.agent.scheduler.wait(latch, deadline) or receiver.queue):
                raise receiver.timeout_error()
            latch.done = False  # a late wake-up, for an item that has been read already

    async def __anext__(self) -> Any:
        if self._is_reading:
            raise self._has_reader()
        receiver, message = self._receiver, None
        count = receiver.window.count
        try:
            self._is_reading = True
            if not receiver.queue:
                await self._await(receiver)
            return self._take(receiver, message := receiver.queue[0], StopAsyncIteration)
        except BaseException:
            self._put_back(receiver, message, count)
            raise

    async def _await(self, receiver: _StreamReceiver) -> None:
        loop, changed, seconds = asyncio.get_running_loop(), asyncio.Event(), receiver.call.timeout
        receiver.waiting_since = time.monotonic()
        receiver.wake = lambda: call_soon_on(loop, changed.set)
        is_late = False

        def time_out() -> None:
            nonlocal is_late
            is_late = True
            changed.set()

        timer = loop.call_later(seconds, time_out) if seconds else None
        try:
            while not receiver.queue:
                if is_late:
                    raise receiver.timeout_error()
                await changed.wait()
                changed.clear()
        finally:
            if timer is not None:
                timer.cancel()

    @uninterruptible
    def _put_back(
        self, receiver: _StreamReceiver, message: Message | Failure | None, count: int
    ) -> None:
        """Undo a `next` that has raised, at whatever point it was stopped."""
        queue = receiver.queue
        if not (message is None or receiver.is_closed or (queue and queue[0] is message)):
            queue.appendleft(message)
        receiver.window.count, receiver.wake = count, None
        self._is_reading = receiver.is_waiting_thread = False

    def _take(
        self, receiver: _StreamReceiver, message: Message | Failure | None, end: type[Exception]
    ) -> Any:
        """Return the item in the first message of the queue.

        If that message ends the stream, raise the generator's error, or else `end`.
        """
        queue, window = receiver.queue, receiver.window
        receiver.wake, receiver.is_waiting_thread = None, False
        if type(message) is Message and message.kind == wire.ITEM:
            if window.count + 1 >= window.report_at:
                receiver.send_taken()
            try:
                item = receiver.agent.endpoint.decode(message, "a stream's item")
            except MpirpcError:
                receiver.close()
                raise
            window.count += 1
            if queue[0] is message:  # otherwise another thread has closed the stream
                del queue[0]
            self._is_reading = False
            return item
        self._is_reading = False
        _, failure = receiver.agent.pending.try_read(message)
        try:
            if failure is None:
                raise end
            try:
                failure.throw()
            except (StopIteration, StopAsyncIteration) as error:  # it would look like the end
                raise RuntimeError(f"{receiver.name} raised {type(error).__name__}") from error
        except Exception as error:
            if not came_from_handler(error):
                receiver.close()
            raise

    def _has_reader(self) -> ValueError:
        return ValueError(f"{self} is being read by another thread or task")

    def close(self) -> None:
        """Have the generator closed, so that its `finally` runs. This does not wait for that."""
        self._receiver.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self._receiver.close()


def check_ahead(ahead: int) -> int:
    if not (isinstance(ahead, int) and ahead >= 1):
        raise ValueError(f"ahead must be a whole number of items, at least 1; not {ahead!r}")
    return ahead


def open_stream(
    to: int | Address, target: object, args: Args, kwargs: Kwargs, timeout: float, ahead: int
) -> Stream:
    """Start a stream: of a function on the rank `to`, or of a method of the actor at `to`."""
    agent, opener = Agent.current(), StreamOpener(target, ahead)
    refuse_context("a stream")
    if isinstance(to, RRef):
        to._live_host("an actor")
        call = agent.caller.new_call(to._owner, opener, timeout, address=to)
    else:
        call = agent.caller.new_call(to, opener, timeout)
    encoded = agent.caller.encode(call, args, kwargs, copy=True, shared=None)
    receiver = _StreamReceiver(agent, call, ahead)
    stream = Stream(receiver)
    receiver.open(encoded)
    return stream


def rpc_stream(
    to: Worker,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = UNSET,
    *,
    ahead: int = AHEAD,
) -> Stream:
    """Start a generator on a worker, and read its items as they are made.

    Args:
        to, args, kwargs: As in `rpc_sync`.
        func: A generator function, plain or async.
        timeout: Seconds for each item; -1 for `Options.rpc_timeout`, and 0 for no limit.
        ahead: How many items the generator may run before the reader.

    Returns:
        An iterator for `for` or `async for`, with `close()`. It raises the generator's exception
        after the items before it. After a `DeadlineError` it can be read on.

    Raises:
        ValueError: `ahead` is not a whole number of at least 1.
        DeadlineError: `Options.max_calls_in_flight` held the call back for its whole timeout.
        MpirpcError, TypeError: This thread is in an autograd context, or the call cannot be sent,
            as in `rpc_sync`.
    """
    rank = Agent.current().workers.rank_of(to)
    check_call(func, args)
    return open_stream(rank, func, args, kwargs, timeout, check_ahead(ahead))
