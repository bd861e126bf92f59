"""An actor with `isolate=True`, on its owner. `guest.py` is the side of the child process.

The mailbox and its thread are those of any actor, so order, streams, results and traces work alike.
But each method is a stand-in that calls the child. For a generator or a coroutine the child answers
with a number, and the stand-in wraps that in a generator or a coroutine of its own.

A child works only while its rank waits for an answer. Running each coroutine to its end would
deadlock one that waits for a later call, as for a queue's item. So while the child has asyncio
tasks, the mailbox's event loop *pumps*: it has the child run its own loop for a few milliseconds,
again and again, between the turns of other calls.

Only the actor's thread uses the child, so there is no lock. Other threads may only kill it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from mpirpc._protocol.pacing import SPIN
from mpirpc._text import log
from mpirpc.errors import MpirpcError, WorkerLostError
from mpirpc.rpc._actors import guest
from mpirpc.rpc._actors.guest import Kept
from mpirpc.rpc._actors.mailbox import ActorMailbox
from mpirpc.rpc._calls.awaited import may_withdraw
from mpirpc.rpc._calls.request import Request
from mpirpc.rpc._children.child import Child, ChildDiedError
from mpirpc.rpc._streams.producer import StreamOpener
from mpirpc.rpc._threads.thread_state import current_request

_PUMP_SECONDS = 0.004  # a call that arrives meanwhile waits for this long at most


class IsolatedMailbox(ActorMailbox):
    can_be_stopped = True

    def __init__(self, name: str, is_async: bool, max_restarts: int) -> None:
        self._is_async, self._restarts_left = is_async, max_restarts  # negative for no limit
        self._child: Child | None = None  # None from a crash until the next call
        self._recipe: tuple[Any, ...] = ()  # the arguments of `guest.build`, for a restart
        # The calls that wait for a task of the child, by its number. The future says that the task
        # has ended, and whether it was cancelled.
        self._waiting: dict[Kept, tuple[Request, asyncio.Future[bool]]] = {}
        self._is_pumping, self._called_at = False, 0.0
        super().__init__(name, is_async)

    def _construct(self, cls: Callable[..., object], args: Any, kwargs: Any) -> None:
        recipe = cls, args, kwargs, self._is_async
        self._start(recipe)
        self._recipe = recipe if self._restarts_left else ()

    def _start(self, recipe: tuple[Any, ...]) -> Child:
        """Build the object in a new child. If that fails, no child is left."""
        self._child = child = Child(self._agent.endpoint)
        if self.has_ended:  # it was killed before there was a child to kill
            child.kill()
        try:
            child.call(guest.build, recipe)
        except BaseException:
            self._child = None
            child.close()
            raise
        self._pump_soon()
        return child

    def resolve(self, function: Any) -> Callable[..., Any]:
        if type(function) is str and not self._turns.is_closed:
            return functools.partial(self._invoke, function.rpartition(".")[2])
        return super().resolve(function)

    def _invoke(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        is_stream = isinstance(current_request().function, StreamOpener)
        while True:
            child = self._child or self._restart()
            try:
                result = self._call(child, guest.invoke, method, args, kwargs, is_stream)
                break
            except ChildDiedError as error:
                if error.has_read_call or self.has_ended:
                    raise
                # The child died between two calls, and this one has not run. A new child gets it.
            finally:
                self._called_at = time.monotonic()
                self._pump_soon()
        if type(result) is not Kept:
            return result
        if result.kind == guest.TASK:
            return self._await(child, result)
        return (self._items if result.kind == guest.ITEMS else self._async_items)(child, result)

    def _call(self, child: Child, function: Callable[..., Any], *args: Any) -> Any:
        """Call a child, which may be one that has died since it made a generator or a task."""
        try:
            # Before the child does anything else, such as to put an item in a queue.
            if child is self._child and (abandoned := self._abandoned()):
                child.call(guest.withdraw, (abandoned,))
            return child.call(function, args)
        except ChildDiedError as error:
            if child is self._child:
                self._child = None
                self._wake_waiting(dict.fromkeys(self._waiting, False))
                self._on_death(error)
            raise

    def _abandoned(self) -> list[Kept]:
        return [task for task, (request, _) in self._waiting.items() if may_withdraw(request)]

    def _on_death(self, error: BaseException) -> None:
        if not self._restarts_left:
            self.cut_off(WorkerLostError, f"has died, and has no restart left. {error}")
        elif not self.has_ended:
            log.warning("the actor %s will restart. %s", self.name, error)

    def _restart(self) -> Child:
        """A restart that fails counts as another death, and fails the call that it was for."""
        self._restarts_left -= 1
        try:
            return self._start(self._recipe)
        except Exception as error:
            self._on_death(MpirpcError(f"Its last restart raised {error!r}"))
            raise

    def _items(self, child: Child, kept: Kept) -> Iterator[Any]:
        try:
            while item := self._call(child, guest.next_item, kept):
                yield item.pop()
        finally:
            with contextlib.suppress(ChildDiedError):
                self._call(child, guest.close_items, kept)

    async def _async_items(self, child: Child, kept: Kept) -> AsyncIterator[Any]:
        try:
            while item := await self._await(child, self._call(child, guest.next_item, kept)):
                yield item.pop()
        finally:
            with contextlib.suppress(ChildDiedError):
                await self._await(child, self._call(child, guest.close_items, kept))

    async def _await(self, child: Child, task: Kept) -> Any:
        """Run a coroutine of the child as a task there. Cancelling this cancels that task."""
        if child is self._child:
            request, ended = current_request(), asyncio.get_running_loop().create_future()
            has_ended = self._call(child, guest.start, task, may_withdraw(request))
            self._waiting[task] = request, ended
            self._wake_waiting(has_ended)
            self._pump_soon()
            while not ended.done():
                try:
                    await asyncio.shield(ended)
                except asyncio.CancelledError:
                    self._call(child, guest.cancel, task)
            if ended.result():
                raise asyncio.CancelledError
        return self._call(child, guest.outcome, task)

    def _pump_soon(self) -> None:
        if self._loop is not None and not self._is_pumping:
            self._is_pumping = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._is_pumping = False
        if self._child is not None:
            is_call_near = self.has_queue or time.monotonic() - self._called_at < SPIN
            seconds = 0 if is_call_near else _PUMP_SECONDS
            with contextlib.suppress(ChildDiedError):
                ended, has_tasks = self._call(self._child, guest.run, seconds, [*self._waiting])
                self._wake_waiting(ended)
                if has_tasks:
                    self._pump_soon()

    def _wake_waiting(self, ended: dict[Kept, bool]) -> None:
        for task, is_cancelled in ended.items():
            self._waiting.pop(task)[1].set_result(is_cancelled)

    def _interrupt(self) -> None:
        if (child := self._child) is not None:
            child.kill()

    def _drop_instance(self) -> None:
        child, self._child, self._recipe = self._child, None, ()
        if child is not None:
            with contextlib.suppress(Exception):  # nobody is left to tell
                child.call(guest.end)
            child.close()
