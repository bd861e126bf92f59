"""`Call`, the caller's record of one call, and `Future`, which is what the user holds for it.

The future is a real `torch.futures.Future`, so torch's own functions accept it. It adds timeouts,
cancellation and asyncio. Its `wait` also polls for the answer and completes the future on the
waiting thread, which saves a hand-off between threads.

Nothing here has a lock. `_calls/pending.py` changes a call's state, and decides which thread
completes its future.

Several functions that give torch a callback are critical sections. torch runs the callback at once
if the future is done, and swallows whatever it raises, so a signal's exception would be lost there.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from mpirpc._memory.gpu.streams import Fence
from mpirpc._memory.gpu.streams import is_started as uses_gpu
from mpirpc._memory.views import Loan
from mpirpc._process.interrupts import came_from_handler, uninterruptible
from mpirpc._protocol import wire
from mpirpc._protocol.admission import Handler
from mpirpc._protocol.credit import Batch
from mpirpc._protocol.wire import Message
from mpirpc._text import name_of
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc._grad.constants import Detached
from mpirpc.rpc._grad.contexts import Context
from mpirpc.rpc._handles.failure import Failure, error_of
from mpirpc.rpc._handles.task_cancellation import TaskCancellation
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import AnyFuture, fail_with, on_each_read

T = TypeVar("T")
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None
Queue = tuple[int, int | None]  # where a call waits: its worker, and the id of its actor if any

UNSET = -1.0  # as a timeout, this means `Options.rpc_timeout`
# How long a caller that gives up on a call waits to hear from the callee what has become of it.
SECONDS_FOR_REPLY = 0.1


class Reply(Latch):
    """A latch for the callee's reply to a CANCEL or a HOLD. Settling the call sets it too."""

    state: bytes | None = None  # the body of the STATE, if one has come


class Completer(Protocol):
    """What a future needs of `Pending`, which is in a higher layer."""

    def await_future(self, call: Call, deadline: float | None = None) -> bool:
        """Wait for a call, and see that its future is completed. Return False on the deadline."""

    def follow_up(self, call: Call, kind: int, will_block: bool = False) -> Reply:
        """Send a CANCEL, a HOLD or a RESUME for a call, unless that has been done."""

    def wait(self, latch: Latch, deadline: float | None) -> bool: ...

    def expect_callback(self, call: Call) -> None:
        """Have the call's future completed on a thread that may run users' callbacks."""


class Call(Latch):
    """One call, as its caller sees it.

    It is a latch that is set once the call is settled and `outcome` has been stored. The outcome is
    the answer's message, which is unpickled later by whoever reads it, or a failure that arose on
    this rank, such as a timeout. It is None after a `remote` call that was answered, since the
    result stays on the callee.
    """

    __slots__ = (
        "address",
        "batch",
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
        "inputs",
        "is_awaited",
        "is_for_stream",
        "is_overdue",
        "is_watched",
        "kind",
        "label",
        "lender",
        "loans",
        "on_settled",
        "outcome",
        "queue",
        "replies",
        "size",
        "started",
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
        self.done, self.sleepers = False, ()  # as in `Latch.__init__`, without the Python call
        self.id = call_id
        self.to = to
        self.kind = kind  # one of `wire.REQUESTS`
        self.function = function
        self.started = now
        self.timeout = timeout
        self.deadline = now + timeout if timeout else None
        self.is_watched = False  # no thread waits for it with its deadline, so the poller does
        self.is_overdue = False  # past its deadline, while its callee is asked whether it started
        self.context: Context | None = None  # the autograd context in which it was made
        self.inputs: Sequence[torch.Tensor] = ()  # with no context, its arguments that require grad
        self.depth = self.flags = 0  # as in the message's header
        self.creates: int | None = None  # for `remote`, the id of the RRef that gets the result
        self.label: Hashable = None  # for the envelope
        self.outcome: Message | Failure | None = None
        self.future: Future[Any] | None = None  # until a thread begins to complete it
        self.lender: Handler | None = None  # the handler that made it, whose slot is lent meanwhile
        self.is_awaited = False  # a thread waits for this call, and will complete the future itself
        self.is_for_stream = False  # a stream's generator has made it
        self.has_callbacks = False  # its future has some, so only the pool may complete that
        self.size = 0  # the bytes of the request
        self.loans: Sequence[Loan] = ()  # the program's own memory that the request is sent from
        self.address = address  # the RRef of the actor that it is for, kept until it is settled
        self.queue: Queue = (to, None if address is None else address._id)
        self.batch: Batch | None = None  # if it has paid credit, the calls with which that returns
        self.replies: dict[int, Reply] | None = None  # by the kind of message that has followed it
        # For an executor's task, which has no future of ours. It runs as a receive callback does.
        self.on_settled: Callable[[Call], object] | None = None


class PostponedWork:
    """Work in the scheduler's queue of settled calls.

    The pool runs it only if no waiting caller gets to it first. The work is held in `future`, since
    that is the field by which the scheduler tells whether an entry is still to be done. Setting
    that field to None withdraws the work.
    """

    __slots__ = ("future",)

    def __init__(self, work: Callable[[], object]) -> None:
        self.future: Callable[[], object] | None = work


def refuse_own_turn(address: Any, function: object) -> None:
    """Raise if this thread is an actor's, and is about to wait for a call to that same actor.

    `address` is None for a call that is not to an actor.
    """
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
    _is_from_coroutine = False  # an `async def` function has returned its result
    # For a future from `gather`, its parts until it is complete.
    _members: Sequence[Future[Any]] = ()
    # The callbacks that `asyncio.wait` has added, each with the loop on which it must run.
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
        elif not AnyFuture.done(self):
            # There is no call to poll for. torch's own wait has no timeout, and ignores Ctrl-C.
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

    def result(self, timeout: float | None = None) -> T:
        """The same as `wait`, under the name that the futures of an executor have.

        Args:
            timeout: As in `wait`.

        Returns:
            The result.
        """
        return self.wait(timeout)

    def _calls(self) -> list[Call]:
        """Return the calls that this future still waits for."""
        return [call for future in (self, *self._members) if (call := future._call) is not None]

    def cancel(self) -> bool:
        """Ask the callee to drop the call, or to cancel its coroutine, and wait for its reply.

        A plain handler that has started is not interrupted, but sees `mpirpc.cancelled()`. The
        calls of `rpc_all_async` are cancelled only if all of them can be. An actor group's call
        cannot be cancelled, since its members must stay in step. If the callee is frozen, this
        waits until the call's timeout.

        Cancelling an asyncio task that awaits this future does the same, but waits at most 0.1 s
        for the reply. If the coroutine had already returned, the `await` gives its result, and the
        cancellation takes effect at the task's next wait.

        Returns:
            Whether the call is cancelled. `wait` then raises `CancelledError`. Otherwise the call's
            result or error still comes.
        """
        members, calls = self._members, self._calls() if self.may_cancel else []
        if len(members) > 1:
            _cancel_all_or_none(calls, has_all=len(calls) == len(members))
        elif calls:
            calls[0].completer.follow_up(calls[0], wire.CANCEL, will_block=True)
        for call in calls:
            if call.replies and (reply := call.replies.get(wire.CANCEL)) is not None:
                call.completer.wait(reply, None)  # at the latest, the call's own deadline ends this
        if any(member._is_cancelled for member in members):
            self._is_cancelled = True
        if self._is_cancelled:
            wait_until_done([self])
        return self._is_cancelled

    def cancelled(self) -> bool:
        """Return whether the call has been cancelled, so that `wait` raises `CancelledError`."""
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
            A future of this class, for the callback's outcome.
        """
        if not callable(callback):
            raise TypeError(f"then(): incompatible function arguments. {callback!r} is no function")
        if (call := self._call) is not None:
            call.completer.expect_callback(call)
        if torch.is_grad_enabled():
            return _then_as_ours(self, callback)

        def constant(future: Any) -> Any:  # the callback runs on a thread that has gradients on
            return Detached(callback(future), copies_objects=True, keeps_leaves=False).value

        return _then_as_ours(self, constant)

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
        """Add a callback of `asyncio.wait`, so that it runs on the current event loop.

        `asyncio.wait` treats any object as one of asyncio's own futures, and gives it a callback
        that is not thread-safe. It later removes that callback, which torch's futures cannot do. So
        such callbacks are kept in a dict of ours.
        """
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
            loop, cancellation = asyncio.get_running_loop(), TaskCancellation()
            finished = asyncio.Event()

            self.add_done_callback(lambda _: call_soon_on(loop, finished.set))
            try:
                yield from finished.wait().__await__()
            except asyncio.CancelledError:
                calls = self._calls() if self.may_cancel else []
                replies = [call.completer.follow_up(call, wire.CANCEL) for call in calls]
                if self._members or not cancellation.can_be_postponed:
                    raise
                # A coroutine may have returned just before the CANCEL, and so have taken an item
                # from a queue for good. In one process that item would reach the awaiting task.
                if replies:
                    yield from _await_reply(replies[0]).__await__()
                if not self._is_from_coroutine:
                    raise
                yield from finished.wait().__await__()
                cancellation.postpone()
        return self.value()


async def _await_reply(reply: Reply) -> None:
    """Wait briefly until a cancelled call is over, or is known to go on."""
    loop, replied = asyncio.get_running_loop(), asyncio.Event()
    reply.sleepers += (_LoopWakeup(loop, replied),)
    timer = loop.call_later(SECONDS_FOR_REPLY, replied.set)
    try:
        if not reply.done:
            await replied.wait()
    finally:
        timer.cancel()


class _LoopWakeup(Wakeup):
    """Sets an event of asyncio when it is rung, from any thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._loop, self._event = loop, event

    def ring(self) -> None:
        call_soon_on(self._loop, self._event.set)


@uninterruptible
def _cancel_all_or_none(calls: Sequence[Call], has_all: bool) -> None:
    """Send CANCEL for these calls if it will succeed for each, and otherwise let all of them run.

    Cancelling each by itself would drop some calls and not others, and the list of results could
    then never come. So the callees first hold back the calls that have not started.
    """
    kind = wire.RESUME
    try:
        if has_all and not any(wire.RESUME in (call.replies or ()) for call in calls):
            replies = [call.completer.follow_up(call, wire.HOLD) for call in calls]
            if all(
                call.completer.wait(reply, None) and reply.state == wire.HELD
                for call, reply in zip(calls, replies, strict=True)
            ):
                kind = wire.CANCEL
    finally:
        for call in calls:
            call.completer.follow_up(call, kind, will_block=True)


def call_soon_on(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any
) -> None:
    """Schedule a callback on a loop from any thread. Do nothing if the loop is closed."""
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        pass


def _then_as_ours(future: Future[Any], callback: Callable[[Any], Any]) -> Future[Any]:
    """Like torch's `then`, but return one of our futures.

    asyncio cannot wait for the future that torch returns, and a further `then` on it would give no
    constant under `no_grad`. That future also knows of no devices, so its readers would not wait
    for the work that the callback has queued on a GPU.
    """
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

    fences: list[Fence] = []  # filled by `run`
    AnyFuture.then(future, run).add_done_callback(finish)
    return child


def on_failure(future: torch.futures.Future[Any], callback: Callable[[], object]) -> None:
    """Have `callback()` run if the future fails.

    Unlike `add_done_callback`, this still lets a waiter complete the future on its own stack. So it
    is only for mpirpc's own callbacks, which take no lock of the user's.
    """
    AnyFuture.add_done_callback(future, functools.partial(_call_if_failed, callback))


@uninterruptible
def _call_if_failed(callback: Callable[[], object], future: torch.futures.Future[Any]) -> None:
    if error_of(future) is not None:
        callback()


def wait_until_done(futures: Sequence[torch.futures.Future[Any]]) -> None:
    """Wait for every future, and ignore their errors. Only a signal's exception gets out."""
    for future in futures:
        try:
            future.wait()
        except Exception as error:
            if came_from_handler(error):
                raise


def wait_for_all(futures: Sequence[torch.futures.Future[T]]) -> list[T]:
    """Return the futures' values. The first error is raised, but only once all are done."""
    wait_until_done(futures)
    return [future.wait() for future in futures]


@uninterruptible
def gather(
    futures: Sequence[Future[T]], blame: Callable[[], Future[T] | None] = lambda: None
) -> Future[list[T]]:
    """Return a future for the list of these futures' values. It is complete once all of them are.

    If any fails, it gets the error of the future that `blame()` returns, or else of the first in
    the list that failed. If any is cancelled, so is this.
    """
    result: Future[list[T]] = Future()
    result._members = futures

    @uninterruptible
    def finish(_: object) -> None:
        errors = [(future, error_of(future)) for future in futures]
        failed = next((future for future, error in errors if error is not None), None)
        failed = failed and (blame() or failed)
        if (cancelled := next((it for it in futures if it._is_cancelled), None)) is not None:
            failed, result._is_cancelled = cancelled, True
        result._members = ()
        if failed is None:
            if uses_gpu():  # reading each part lets the reader's streams use its tensors
                on_each_read(result, lambda _: [future.value() for future in futures])
            result.set_result([future.value() for future in futures])
        else:
            fail_with(result, AnyFuture.wait, failed)

    torch.futures.collect_all(list(futures)).add_done_callback(finish)
    return result
