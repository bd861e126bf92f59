"""A stream on the worker that runs its generator.

A plain generator runs in *turns*. In one turn it makes items until the consumer's window is full,
or until other calls are waiting. Each turn is queued as a new call would be, with the scheduler or
with the actor. So a paused generator holds no thread, and an endless one starves no other call. On
an actor with an event loop, a turn also ends once it has lasted a millisecond, for the coroutines.

An async generator is a task: on its actor's event loop, or else on the rank's.

A stream is *cut off* when its actor is closed, or by `shutdown`. Its reader then gets an error in
place of the end, so that it does not take the items so far for all.

Both kinds are the `StreamListener` of their request, so TAKEN and CANCEL reach them in receive
callbacks. Only `_PlainProducer` needs locks, and it says what they guard.
"""

from __future__ import annotations

import abc
import asyncio
import functools
import inspect
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

from mpirpc._process.interrupts import interruptible
from mpirpc._protocol.stream import ProducerWindow
from mpirpc._text import log, name_of
from mpirpc.errors import MpirpcError
from mpirpc.rpc._agent.agent import Agent
from mpirpc.rpc._calls.request import DeferredReply, Request
from mpirpc.rpc._handles.future import call_soon_on
from mpirpc.rpc._threads.lifetime import BackgroundWork
from mpirpc.rpc._threads.thread_state import GeneratorState, current_request

_END = object()
_CLOSED_BY_SHUTDOWN = "RPC has been shut down, which closed the stream of"
_TURN_SECONDS = 0.001  # after so long, a plain generator lets its actor's event loop run
_CLOSING_SECONDS = 10.0  # how long a graceful shutdown waits for an async generator's `finally`


class StreamOpener:
    """The target of the call that opens a stream.

    `target` is the user's function, or the name of an actor's method.
    """

    def __init__(self, target: Any, ahead: int) -> None:
        self._target, self._ahead, self.__qualname__ = target, ahead, name_of(target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> DeferredReply:
        request, name = current_request(), self.__qualname__
        function = request.mailbox.resolve(self._target) if request.mailbox else self._target
        state = GeneratorState()
        items = state.run(functools.partial(function, *args, **kwargs))
        if isinstance(items, AsyncIterable):
            state.run(_AsyncProducer(request, name, self._ahead).start, aiter(items))
        elif isinstance(items, Iterable):
            items = state.run(iter, items)
            _PlainProducer(request, name, self._ahead, items, state).take_turn()
        else:
            if inspect.iscoroutine(items):
                items.close()
            raise TypeError(
                f"rpc_stream needs a function that yields, and {name} gave "
                f"{type(items).__name__}. For one result, use rpc_sync or rpc_async."
            )
        return DeferredReply()


class _Producer(BackgroundWork, abc.ABC):
    def __init__(self, request: Request, name: str, ahead: int) -> None:
        self._request, self._name, self._window = request, name, ProducerWindow(ahead)
        self._agent = Agent.current()
        self._cut_off: BaseException | None = None  # if the stream is cut off, the reader's error

    @abc.abstractmethod
    def on_cancel(self) -> None:
        """See that the generator is closed, now that it `_must_stop`."""

    def _register(self) -> None:
        """Begin to hear of the consumer's messages, and of the end of RPC."""
        self._request.stream_listener = self  # type: ignore[assignment]
        self._agent.endpoint.background_work.add(self)
        if self._request.source in self._agent.pending.lost:
            self._request.is_cancelled = True

    @property
    def _is_unwanted(self) -> bool:
        """Whether nobody will read any more: the stream is closed, its reader lost, or RPC over."""
        return self._request.is_cancelled or self._agent.lifetime.is_over

    @property
    def _must_stop(self) -> bool:
        return self._cut_off is not None or self._is_unwanted

    def tells_to_stop(self) -> bool:
        # The call that closes an actor waits for the generator's turn to end. So the generator must
        # hear of it earlier. One that never asks runs on, and may yet reach its true end.
        mailbox = self._request.mailbox
        if mailbox is not None and mailbox.is_closing and self._cut_off is None:
            self._cut_off = mailbox.closed_error()
        return self._must_stop

    @property
    def is_open_stream(self) -> bool:
        return not self._must_stop

    def close_stream(self) -> None:
        if self.is_open_stream:
            self._cut_off = MpirpcError(f"{_CLOSED_BY_SHUTDOWN} {self._name}")
            self._request.is_abandoned = True
            self.on_cancel()

    def _answer(self, error: BaseException | None) -> None:
        """End the stream, by answering the call that opened it."""
        request = self._request
        if self._must_stop:
            # A generator that reads another stream is expected to fail when `shutdown` closes both.
            is_expected = type(error) is MpirpcError and str(error).startswith(_CLOSED_BY_SHUTDOWN)
            if error is not None and not is_expected:
                log.error("the stream of %s failed after it was closed", self._name, exc_info=error)
            error = None if self._is_unwanted else self._cut_off
        self._agent.callee.answer(request, None, error)
        request.stream_listener = None
        self._agent.endpoint.background_work.discard(self)

    def counts(self) -> Mapping[str, int]:
        return {"streams": 1}


class _PlainProducer(_Producer):
    """Runs a plain generator, one turn at a time, on whichever thread gets that turn.

    `_lock` guards `_has_turn`, so that only one turn is queued. `_running` is held by the thread
    that is inside the generator.
    """

    def __init__(
        self, request: Request, name: str, ahead: int, items: Iterator[Any], state: GeneratorState
    ) -> None:
        super().__init__(request, name, ahead)
        self._items: Iterator[Any] | None = items  # None once the stream has ended
        self._state = state
        self._lock, self._running = threading.RLock(), threading.Lock()
        self._has_turn = True  # a turn is running or queued
        if request.mailbox is not None:
            request.mailbox.plain_streams.add(self)
        self._register()

    def on_taken(self, count: int) -> None:
        self._window.on_taken(count)
        self._queue_turn()

    def on_cancel(self) -> None:
        self._queue_turn()

    def _queue_turn(self) -> None:
        with self._lock:
            if self._has_turn or not (self._window.count < self._window.limit or self._must_stop):
                return
            self._has_turn = True
        self._agent.callee.queue(self._request.continuation(self._next_turn, self._name))

    def _next_turn(self) -> None:
        mailbox, spans = self._request.mailbox, self._agent.endpoint.spans
        if mailbox is not None and mailbox.has_ended:
            return  # the actor's own thread breaks this stream off
        if spans.tracer is None:
            self.take_turn()
        else:
            with spans.handling(self._name, self._request.source):
                self.take_turn()

    def take_turn(self) -> None:
        with self._running:
            if self._items is None:
                return
            try:
                is_over = self._state.run(self._produce, self._items)
            except BaseException as error:
                self._end(error)
                return
            if is_over:
                self._end(None)
                return
        self._has_turn = False
        self._queue_turn()

    def _produce(self, items: Iterator[Any]) -> bool:
        """Make and send the items of one turn. Return True if there will be no more."""
        request, window, agent = self._request, self._window, self._agent
        has_loop = request.mailbox is not None and request.mailbox.has_loop
        ends_at = time.monotonic() + _TURN_SECONDS
        while self._cut_off is None and not (request.is_cancelled or agent.lifetime.is_over):
            if window.count >= window.limit:
                return False
            if (item := next(items, _END)) is _END:
                break
            agent.callee.send_item(request, item)
            del item  # do not keep it alive while the next one is made
            window.count += 1
            if self._are_others_waiting() or (has_loop and time.monotonic() > ends_at):
                return False
        return True

    def _are_others_waiting(self) -> bool:
        """Whether other calls wait for the actor's turn or the slot that this generator has."""
        if (mailbox := self._request.mailbox) is not None:
            return mailbox.has_queue
        return bool(self._agent.scheduler.fresh or self._agent.scheduler.nested)

    def _end(self, error: BaseException | None) -> None:
        items, self._items = self._items, None
        if self._request.mailbox is not None:
            self._request.mailbox.plain_streams.discard(self)
        try:
            if inspect.isgenerator(items):
                self._state.run(items.close)
        except Exception as problem:
            error = problem if error is None else error
        self._answer(error)

    def break_off(self, error: BaseException | None) -> None:
        """Close the generator between two turns, because its actor or RPC has ended."""
        if self._running.acquire(False):  # otherwise the turn that is running will end it
            try:
                if self._items is not None:
                    self._cut_off = self._cut_off or error
                    self._end(None)
            finally:
                self._running.release()

    @interruptible
    def join(self, seconds: float) -> None:
        if self._request.mailbox is None:
            self.break_off(None)


class _AsyncProducer(_Producer):
    """Runs an async generator as a task."""

    _task: asyncio.Task[None] | None = None
    _is_closing = False
    _awaited_until = 0.0  # until then, a graceful shutdown waits for this generator to end

    def close_stream(self) -> None:
        # Its `finally` may make calls. But it may also ignore the cancellation, hence the limit.
        self._awaited_until = self._awaited_until or time.monotonic() + _CLOSING_SECONDS
        super().close_stream()

    @property
    def is_idle(self) -> bool:
        return time.monotonic() > self._awaited_until

    def start(self, items: AsyncIterator[Any]) -> None:
        self._has_room = asyncio.Event()
        self._register()
        runner = self._request.mailbox or self._agent.callee.coroutines
        runner.spawn(self._run(items), is_call=False)

    def on_taken(self, count: int) -> None:
        self._window.on_taken(count)
        if (task := self._task) is not None:
            call_soon_on(task.get_loop(), self._has_room.set)

    def on_cancel(self) -> None:
        if (task := self._task) is not None:
            call_soon_on(task.get_loop(), self._interrupt, task)

    def _interrupt(self, task: asyncio.Task[None]) -> None:
        if not self._is_closing:  # a second cancellation would cut the generator's `finally` short
            self._is_closing = True
            task.cancel()

    async def _run(self, items: AsyncIterator[Any]) -> None:
        self._task, error = asyncio.current_task(), None
        try:
            try:
                await self._produce(items)
            finally:
                self._is_closing = True
                if inspect.isasyncgen(items):
                    await items.aclose()
        except asyncio.CancelledError:
            if not self._must_stop:
                error = MpirpcError(
                    f"{self._agent.endpoint.label}: the stream of {self._name} was cancelled "
                    "there, as happens when its actor has been closed"
                )
        except BaseException as problem:
            self._answer(problem)
            return
        finally:
            self._task = None
        self._answer(error)

    async def _produce(self, items: AsyncIterator[Any]) -> None:
        window = self._window
        while not self._must_stop:
            if window.count >= window.limit:
                await self._has_room.wait()
                self._has_room.clear()
                continue
            if (item := await anext(items, _END)) is _END:
                return
            self._agent.callee.send_item(self._request, item)
            del item
            window.count += 1
            await asyncio.sleep(0)  # let other calls run between two items
