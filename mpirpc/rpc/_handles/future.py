"""A call that has been sent, and the future that stands for it."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol, TypeVar

import torch

from mpirpc._memory.gpu.fence import Fence
from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._memory.views import Loan
from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc._protocol.admission import Handler
from mpirpc._protocol.wire import Message
from mpirpc.rpc._grad.constants import Detached
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._handles.failure import Failure, error_of
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._torch_private import AnyFuture, fail_with, on_each_read

T = TypeVar("T")


class Completer(Protocol):
    def await_future(self, call: Call) -> None:
        """Wait for the call's outcome, and see that its future is completed."""

    def expect_callback(self, call: Call) -> None:
        """Have the future completed on a thread that may run users' code."""


class Call(Latch):
    """Done when `outcome` is there. A message is decoded by whoever takes it."""

    __slots__ = (
        *("id", "to", "kind", "function", "started", "timeout", "deadline", "context", "depth"),
        *("creates", "outcome", "future", "lender", "is_awaited", "has_callbacks", "size"),
        *("loans", "completer", "flags"),
    )

    completer: Completer  # set with `future`

    def __init__(
        self, call_id: int, to: int, kind: int, function: object, timeout: float, now: float
    ) -> None:
        self.done, self.sleepers = False, ()
        self.id = call_id
        self.to = to
        self.kind = kind
        self.function = function
        self.started = now
        self.timeout = timeout
        self.deadline = now + timeout if timeout else None
        self.context: Context | None = None
        self.depth = self.flags = 0
        self.creates: int | None = None  # the RRef that gets its result
        self.outcome: Message | Failure | None = None
        self.future: Future[Any] | None = None
        self.lender: Handler | None = None  # it holds no slot until the future is complete
        self.is_awaited = False  # a thread waits for this call, and will complete the future itself
        self.has_callbacks = False
        self.size = 0  # of the request
        self.loans: Sequence[Loan] = ()  # the program's memory that it is sent from


class Future(torch.futures.Future[T]):
    """A torch future whose `wait` polls for the answer, which saves a hand-off between threads."""

    __slots__ = ("_call",)  # a dict would be one more object for the collector to walk

    def __init__(self, call: Call | None = None) -> None:
        AnyFuture.__init__(self, [])
        self._call = call  # until this is complete

    def wait(self) -> T:
        if (call := self._call) is not None:
            call.completer.await_future(call)
        elif not AnyFuture.done(self):  # torch's own wait is deaf to Ctrl-C
            wakeup = Wakeup()
            AnyFuture.add_done_callback(self, uninterruptible(lambda _: wakeup.ring()))
            while not AnyFuture.done(self):
                wakeup.sleep(1)
        return AnyFuture.wait(self)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        if (call := self._call) is not None:
            call.completer.expect_callback(call)
        then = functools.partial(_then_on_gpu, self) if uses_gpu() else super().then
        if torch.is_grad_enabled():
            return then(callback)
        return then(lambda future: Detached(callback(future), keeps_leaves=False).value)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        if (call := self._call) is not None:
            call.completer.expect_callback(call)
        super().add_done_callback(callback)

    def done(self) -> bool:
        if (call := self._call) is not None and call.done and not call.has_callbacks:
            call.completer.await_future(call)
        return AnyFuture.done(self)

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


def _then_on_gpu(future: Future[Any], callback: Callable[[Any], Any]) -> Future[Any]:
    """torch's own child has no devices, so its waiters would not wait for the callback's work."""
    child: Future[Any] = Future()

    @uninterruptible
    def finish(done: Any) -> None:
        if error_of(done) is None:
            on_each_read(child, fences.pop().admit)
            child.set_result(done.value())
        else:
            fail_with(child, AnyFuture.wait, done)

    def run(parent: Any) -> Any:
        value = callback(parent)
        fences.append(Fence())
        return value

    fences: list[Fence] = []
    AnyFuture.then(future, run).add_done_callback(finish)
    return child


def on_failure(future: torch.futures.Future[Any], callback: Callable[[], object]) -> None:
    """For our own callbacks, which are safe on a waiter's stack."""
    AnyFuture.add_done_callback(future, uninterruptible(lambda it: error_of(it) and callback()))


def wait_until_done(futures: Sequence[torch.futures.Future[Any]]) -> None:
    for future in futures:
        try:
            future.wait()
        except Exception as error:
            if came_from_handler(error):
                raise


def wait_for_all(futures: Sequence[torch.futures.Future[T]]) -> list[T]:
    """The values of futures. The first error is raised, but only once every future is done."""
    wait_until_done(futures)
    return [future.wait() for future in futures]


def gather(futures: Sequence[torch.futures.Future[T]]) -> Future[list[T]]:
    """A future for the values of these, or for the first of their errors."""
    result: Future[list[T]] = Future()

    @uninterruptible
    def finish(_: object) -> None:
        errors = [(future, error_of(future)) for future in futures]
        failed = next((future for future, error in errors if error is not None), None)
        if failed is None:
            if uses_gpu():
                on_each_read(result, lambda _: [future.value() for future in futures])
            result.set_result([future.value() for future in futures])
        else:
            fail_with(result, AnyFuture.wait, failed)

    torch.futures.collect_all(list(futures)).add_done_callback(finish)
    return result
