"""A call that has been sent, and the future that stands for it."""

from __future__ import annotations

import asyncio
import enum
import functools
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from mpirpc._memory.gpu.streams import Fence
from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._memory.views import Loan
from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc._protocol.admission import Handler
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc._grad.constants import Detached
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._handles.failure import Failure, error_of
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import AnyFuture, fail_with, on_each_read

T = TypeVar("T")
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

UNSET = -1.0  # as a timeout: use the one in Options


class Completer(Protocol):
    def await_future(self, call: Call, deadline: float | None = None) -> bool:
        """Wait for the call's outcome, and see that its future is completed. False if the deadline
        came first."""

    def ask_to_cancel(self, call: Call) -> Latch:
        """The latch is set once the call is settled, or known to have started."""

    def wait(self, latch: Latch, deadline: float | None) -> bool: ...

    def expect_callback(self, call: Call) -> None:
        """Have the future completed on a thread that may run users' code."""


class CallState(enum.Enum):
    """Where a call is in its life. `_calls/pending.py` draws the transitions."""

    QUEUED = enum.auto()  # still on its caller: being pickled, or waiting for credit
    SENT = enum.auto()  # handed to the channel, and waiting for its answer
    OVERDUE = enum.auto()  # past its deadline, while the callee is asked whether it had started
    SETTLED = enum.auto()  # its outcome is decided


# Reading a member through its class takes a Python call in Python 3.11, and every call pays for it.
QUEUED, SENT, OVERDUE, SETTLED = CallState


class Call(Latch):
    """One call, as its caller sees it.

    It is a latch that is set once the call is settled and `outcome` has been stored. The outcome is
    the answer's message, which is unpickled later by whoever reads it, or a failure that arose on
    this rank, such as a timeout. It is None after a `remote` call that was answered, since the
    result stays on the callee.
    """

    __slots__ = (
        "address",
        "cancel_reply",
        "completer",
        "context",
        "creates",
        "deadline",
        "depth",
        "flags",
        "function",
        "future",
        "has_callbacks",
        "id",
        "is_awaited",
        "kind",
        "lender",
        "loans",
        "on_settled",
        "outcome",
        "size",
        "started",
        "state",
        "timeout",
        "to",
    )

    completer: Completer  # set together with `future`

    def __init__(
        self,
        call_id: int,
        to: int,
        kind: int,
        function: object,
        timeout: float,
        now: float,
        address: Any = None,
    ) -> None:
        self.done, self.sleepers = False, ()
        self.state = QUEUED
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
        self.address = address  # the RRef of the actor that it is for, until it is settled
        self.cancel_reply: Latch | None = None  # once it is to be cancelled
        self.on_settled: Callable[[Call], object] | None = None  # in place of a future; a route


class PostponedWork:
    """Stands among the settled calls for other work that a polling caller will likely do itself."""

    __slots__ = ("future",)

    def __init__(self, work: Callable[[], object]) -> None:
        self.future: Callable[[], object] | None = work  # None once it is done


def refuse_own_turn(address: Any, function: object) -> None:
    """An actor's thread is about to wait for a call to this address."""
    owned = address and address._owned
    if owned is not None and owned.value.mailbox is local.mailbox:
        raise MpirpcError(
            f"an actor waits for its own {name_of(function)}, which cannot start until this method "
            "has ended. Call it on `self`, or await the future in an `async def` method."
        )


def deadline_after(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not timeout >= 0:
        raise ValueError(f"a wait's timeout is in seconds, or None; not {timeout!r}")
    return time.monotonic() + timeout


class Future(torch.futures.Future[T]):
    """A torch future whose `wait` polls for the answer, which saves a hand-off between threads."""

    __slots__ = ("_call",)  # a dict would be one more object for the collector to walk

    _is_cancelled = False
    _members: Sequence[Future[Any]] = ()  # of a future for a list, until it is complete
    _for_asyncio: dict[Callable[[Any], object], asyncio.AbstractEventLoop] | None = None
    may_cancel = True

    def __init__(self, call: Call | None = None) -> None:
        AnyFuture.__init__(self, [])
        self._call = call  # until this is complete

    def wait(self, timeout: float | None = None) -> T:
        """Wait for the outcome.

        Args:
            timeout: Seconds; None for no limit but the call's own, and 0 not to wait.

        Returns:
            The result.

        Raises:
            DeadlineError: `timeout` ran out. The call goes on, and can be waited for again.
            concurrent.futures.CancelledError: The call was cancelled.
            Exception: The call's own error, as in `rpc_sync`.
        """
        deadline = None if timeout is None else deadline_after(timeout)
        if (call := self._call) is not None:
            if call.address is not None and deadline is None:
                refuse_own_turn(call.address, call.function)
            if not call.completer.await_future(call, deadline):
                raise DeadlineError(f"{name_of(call.function)} is not done after {timeout:g} s")
        elif not AnyFuture.done(self):  # torch's own wait is deaf to Ctrl-C
            for call in self._calls() if deadline is None else ():
                refuse_own_turn(call.address, call.function)
            wakeup = Wakeup()
            AnyFuture.add_done_callback(self, uninterruptible(lambda _: wakeup.ring()))
            while not AnyFuture.done(self):
                left = 1 if deadline is None else deadline - time.monotonic()
                if left <= 0:
                    raise DeadlineError(f"the future is not done after {timeout:g} s")
                wakeup.sleep(min(left, 1))
        return AnyFuture.wait(self)

    def _calls(self) -> list[Call]:
        return [call for future in (self, *self._members) if (call := future._call) is not None]

    def cancel(self) -> bool:
        """Ask the callee to drop the call, and wait for its word.

        A handler that has started is not interrupted, but sees `mpirpc.cancelled()`.

        Returns:
            Whether the call will never run. `wait` then raises `CancelledError`.
        """
        members, calls = self._members, self._calls() if self.may_cancel else []
        for call, cancel_reply in [(call, call.completer.ask_to_cancel(call)) for call in calls]:
            call.completer.wait(cancel_reply, None)  # the call's own deadline ends this
        if members and all(member._is_cancelled for member in members):
            self._is_cancelled = True
        if self._is_cancelled:
            wait_until_done([self])
        return self._is_cancelled

    def cancelled(self) -> bool:
        """Return whether `cancel` dropped the call, so that it will never run."""
        return self._is_cancelled

    def exception(self) -> BaseException | None:
        """Return the error of a future that is done, or None if it has a result.

        Raises:
            MpirpcError: The future is not done.
        """
        if not self.done():
            raise MpirpcError("the future is not done: wait for it first")
        return error_of(self)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        """Chain a callback, as torch's `then` does.

        Args:
            callback: It is given this future, once that is done.

        Returns:
            A future for the callback's outcome. Under a running event loop it is of this class.
        """
        if (call := self._call) is not None:
            call.completer.expect_callback(call)
        is_ours = uses_gpu() or _is_loop_running()
        then = functools.partial(_then_as_ours, self) if is_ours else super().then
        if torch.is_grad_enabled():
            return then(callback)
        return then(lambda future: Detached(callback(future), keeps_leaves=False).value)

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        """Have a function called once this is done.

        Args:
            callback: It is given this future.
        """
        if (call := self._call) is not None:
            call.completer.expect_callback(call)
        if getattr(callback, "__module__", None) == asyncio.wait.__module__:
            self._call_on_loop(callback)
        else:
            super().add_done_callback(callback)

    def _call_on_loop(self, callback: Callable[[Any], object]) -> None:
        """`asyncio.wait` takes any object for one of its futures, whose callbacks are not
        thread-safe."""
        is_first, loop = self._for_asyncio is None, asyncio.get_running_loop()
        waiting = self._for_asyncio = {} if self._for_asyncio is None else self._for_asyncio
        waiting[callback] = loop

        @uninterruptible
        def hand_over(future: object) -> None:
            for each in waiting.copy():
                if (loop := waiting.pop(each, None)) is not None:
                    call_soon_on(loop, each, future)

        if is_first or AnyFuture.done(self):
            AnyFuture.add_done_callback(self, hand_over)

    def remove_done_callback(self, callback: Callable[[Any], object]) -> int:
        """Remove a callback of `asyncio.wait`. No other can be removed.

        Args:
            callback: The callback.

        Returns:
            How many were removed.
        """
        return int((self._for_asyncio or {}).pop(callback, None) is not None)

    def done(self) -> bool:
        """Return whether there is a result or an error yet, without waiting for one."""
        if (call := self._call) is not None and call.done and not call.has_callbacks:
            call.completer.await_future(call)
        return AnyFuture.done(self)

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()

            self.add_done_callback(lambda _: call_soon_on(loop, finished.set))
            try:
                yield from finished.wait().__await__()
            except asyncio.CancelledError:
                for call in self._calls() if self.may_cancel else ():
                    call.completer.ask_to_cancel(call)
                raise
        return self.value()


def call_soon_on(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any
) -> None:
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:  # it is closed, so nobody waits
        pass


def _is_loop_running() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _then_as_ours(future: Future[Any], callback: Callable[[Any], Any]) -> Future[Any]:
    """asyncio cannot wait for torch's own child. Nor has that devices, so its waiters would not
    wait for the callback's work on a GPU."""
    child: Future[Any] = Future()

    @uninterruptible
    def finish(done: Any) -> None:
        if error_of(done) is None:
            if fences:
                on_each_read(child, fences.pop().admit)
            child.set_result(done.value())
        else:
            fail_with(child, AnyFuture.wait, done)

    def run(parent: Any) -> Any:
        value = callback(parent)
        if uses_gpu():
            fences.append(Fence())
        return value

    fences: list[Fence] = []
    AnyFuture.then(future, run).add_done_callback(finish)
    return child


def on_failure(future: torch.futures.Future[Any], callback: Callable[[], object]) -> None:
    """For our own callbacks, which are safe on a waiter's stack."""
    AnyFuture.add_done_callback(future, functools.partial(_call_if_failed, callback))


@uninterruptible
def _call_if_failed(callback: Callable[[], object], future: torch.futures.Future[Any]) -> None:
    if error_of(future) is not None:
        callback()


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


@uninterruptible  # torch swallows what is raised in a callback that it runs at once
def gather(
    futures: Sequence[Future[T]], blame: Callable[[], Future[T] | None] = lambda: None
) -> Future[list[T]]:
    """A future for the values of these, or for the first of their errors unless `blame` picks."""
    result: Future[list[T]] = Future()
    result._members = futures

    @uninterruptible
    def finish(_: object) -> None:
        errors = [(future, error_of(future)) for future in futures]
        failed = next((future for future, error in errors if error is not None), None)
        failed = failed and (blame() or failed)
        result._is_cancelled = bool(futures) and all(it._is_cancelled for it in futures)
        result._members = ()
        if failed is None:
            if uses_gpu():
                on_each_read(result, lambda _: [future.value() for future in futures])
            result.set_result([future.value() for future in futures])
        else:
            fail_with(result, AnyFuture.wait, failed)

    torch.futures.collect_all(list(futures)).add_done_callback(finish)
    return result
