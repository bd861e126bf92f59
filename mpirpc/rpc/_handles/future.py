"""A call that has been sent, and the future that stands for it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._threads.events import Latch
from mpirpc.rpc._torch_private import AnyFuture, fail_with

if TYPE_CHECKING:
    from mpirpc.rpc._calls.caller import Caller

T = TypeVar("T")


class Call(Latch):
    """Done when `outcome`, a Message or a Failure, is there. It is decoded by whoever takes it."""

    __slots__ = (
        *("id", "to", "function", "started", "timeout", "deadline", "context", "depth", "creates"),
        *("outcome", "future", "lender", "is_awaited", "has_callbacks", "size", "shared", "caller"),
    )

    caller: Caller  # set with `future`

    def __init__(self, call_id: int, to: int, function: Any, timeout: float, now: float) -> None:
        self.done, self.bells = False, ()
        self.id = call_id
        self.to = to
        self.function = function
        self.started = now
        self.timeout = timeout
        self.deadline = now + timeout if timeout else None
        self.context: Any = None
        self.depth = 0
        self.creates: int | None = None
        self.outcome: Any = None
        self.future: Any = None
        self.lender: Any = None  # the handler that holds no slot until the future is complete
        self.is_awaited = False  # a thread waits for this call, and will complete the future itself
        self.has_callbacks = False
        self.size = 0  # known only while tracing
        self.shared: Any = None  # encodings of the same call to other workers, by device map


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = function if isinstance(function, str) else getattr(function, "__qualname__", None)
    name = name if isinstance(name, str) else type(function).__qualname__
    return name.replace("_VariableFunctionsClass.", "torch.")


class Future(torch.futures.Future[T]):
    """A torch future whose `wait` polls for the answer, which saves a hand-off between threads."""

    __slots__ = ("_call",)  # a dict would be one more object for the collector to walk

    def __init__(self, call: Call | None = None) -> None:
        AnyFuture.__init__(self, [])
        self._call = call  # until this is complete

    def wait(self) -> T:
        if (call := self._call) is not None:
            call.caller.await_future(call)
        return AnyFuture.wait(self)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._expect_callback()
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._expect_callback()
        super().add_done_callback(callback)

    def done(self) -> bool:
        if (call := self._call) is not None and call.done and not call.has_callbacks:
            call.caller.await_future(call)
        return AnyFuture.done(self)

    def _expect_callback(self) -> None:
        if (call := self._call) is not None:
            call.has_callbacks = True
            if call.done:
                call.caller.scheduler.submit(call.caller.complete, call)

    def _on_failure(self, callback: Callable[[], object]) -> None:
        """For our own callbacks, which are safe on a waiter's stack."""
        AnyFuture.add_done_callback(self, lambda future: error_of(future) and callback())

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()

            def wake(_: object) -> None:
                if not loop.is_closed():
                    loop.call_soon_threadsafe(finished.set)

            self.add_done_callback(wake)
            yield from finished.wait().__await__()
        return self.value()


def wait_for_all(futures: Sequence[Any]) -> list[Any]:
    """The values of futures. The first error is raised, but only once every future is done."""
    for future in futures:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.wait() for future in futures]


def gather(futures: Sequence[Any]) -> Future[list[Any]]:
    """A future for the values of these, or for the first of their errors."""
    result: Future[list[Any]] = Future()

    def finish(_: object) -> None:
        errors = [(future, error_of(future)) for future in futures]
        failed = next((future for future, error in errors if error is not None), None)
        if failed is None:
            result.set_result([future.value() for future in futures])
        else:
            fail_with(result, AnyFuture.wait, failed)

    torch.futures.collect_all(list(futures)).add_done_callback(finish)
    return result
