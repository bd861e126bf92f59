"""Waiting for whichever of several handles is done first: `wait`, `as_completed`, and torch's
`wait_all`.

A handle is a call's future, a task's future or an RRef. `_End` makes them all look alike.

There is no lock. Other threads only add to a queue, and set a flag or a latch.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from mpirpc._process.interrupts import uninterruptible
from mpirpc._protocol import wire
from mpirpc.errors import DeadlineError, MpirpcError
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._handles.future import Future, deadline_after, refuse_own_turn
from mpirpc.rpc._handles.rref import AWAIT_VALUE, RRef
from mpirpc.rpc._handles.rref_table import FROM_PUT
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._threads.thread_state import local
from mpirpc.rpc._torch_private import before_wait_all

_F = TypeVar("_F")
_END = "_mpirpc_end"  # the attribute in which a handle keeps its `_End`


class FinishedFutures:
    """A queue of the numbers of futures, in the order in which they finish. One thread reads it.

    It must not hold the futures themselves. They hold it through their callbacks, from C++, where
    the garbage collector could not see the cycle.
    """

    def __init__(self) -> None:
        self.numbers: deque[int] = deque()
        self._latch = Latch()

    @uninterruptible
    def note(self, number: int, _: object = None) -> None:
        self.numbers.append(number)
        self._latch.set()

    @uninterruptible  # torch swallows what is raised in a callback that it runs at once
    def watch(self, number: int, future: Any) -> None:
        future.add_done_callback(functools.partial(self.note, number))

    def wait(self, deadline: float | None) -> bool:
        """Wait until `numbers` is not empty. Return False if the deadline comes first."""
        while not self.numbers:
            if deadline is not None and time.monotonic() >= deadline:
                return False
            # Put the new latch in place before looking at `numbers` again, so that no future is
            # missed.
            latch = self._latch = Latch()
            if rref.last_host is None or rref.last_host.lifetime.is_over:
                # RPC is not running, so there is nothing to poll.
                latch.sleepers = (wakeup := Wakeup(),)
                if not self.numbers:
                    wakeup.sleep(1 if deadline is None else min(deadline - time.monotonic(), 1))
            elif not self.numbers:
                rref.last_host.wait(latch, deadline)
        return True


class _End(Wakeup):
    """The moment when a handle is done. `ring` reports it, from any thread.

    A program may wait for the same handles again and again, and a future's callback cannot be
    removed. So the handle keeps this object, which adds one callback for good. It must not hold the
    handle, for the reason that `FinishedFutures` gives.
    """

    def __init__(self) -> None:
        self.is_reached = False
        self.listeners: dict[FinishedFutures, int] = {}  # with the handle's number for each

    @uninterruptible
    def ring(self, _: object = None) -> None:
        self.is_reached = True
        for finished in self.listeners.copy():
            self._tell(finished)

    @uninterruptible
    def listen(self, finished: FinishedFutures, number: int) -> None:
        self.listeners[finished] = number
        if self.is_reached:
            self._tell(finished)

    def _tell(self, finished: FinishedFutures) -> None:
        if (number := self.listeners.pop(finished, None)) is not None:
            finished.note(number)

    @uninterruptible
    def on_owners_answer(self, future: object) -> None:
        error_of(future)  # `to_here` is the one to report that the owner is lost
        self.ring()


def _is_done(handle: Any) -> bool:
    """Return whether a handle is known here to be done."""
    if not isinstance(handle, RRef):
        return bool(handle.done())
    if handle._id & FROM_PUT:
        return True
    if any(latch is not None and latch.done for latch in (handle._owned, handle._creation)):
        return True
    return _END in vars(handle) and vars(handle)[_END].is_reached


@uninterruptible  # torch swallows what is raised in a callback that it runs at once
def _end_of(handle: Any) -> _End:
    if (end := getattr(handle, _END, None)) is not None:
        return end
    end = _End()
    if isinstance(handle, RRef):
        _watch_rref(handle, end)
    else:
        handle.add_done_callback(end.ring)
    with contextlib.suppress(AttributeError):  # torch's own futures take no attributes
        setattr(handle, _END, end)
    return end


def _watch_rref(handle: RRef[Any], end: _End) -> None:
    host = handle._live_host("wait() on it")
    if handle._owned is not None:
        host.rrefs.when_filled(handle._owned, end.ring)
    if (creation := handle._creation) is not None:
        creation.sleepers += (end,)
        if creation.done:
            end.ring()
    elif handle._owned is None:
        asked = host.call_async(handle._owner, AWAIT_VALUE, (handle,), None, 0, kind=wire.FETCH)
        asked.add_done_callback(end.on_owners_answer)


def _numbered(handles: Iterable[Any], function: str) -> dict[int, Any]:
    numbered = dict(enumerate(dict.fromkeys(handles)))
    for handle in numbered.values():
        if not (isinstance(handle, RRef) or hasattr(handle, "add_done_callback")):
            raise TypeError(f"{function} takes futures and RRefs, not {type(handle).__name__}")
    return numbered


def _refuse_own_turns(handles: Iterable[Any]) -> None:
    """Raise if this thread is an actor's, and each of these handles waits for that same actor."""
    refusal = ""  # not the exception, which would be in a cycle with this frame and its handles
    for handle in handles if local.mailbox is not None else ():
        calls = handle._calls() if isinstance(handle, Future) else []
        if isinstance(handle, RRef) and handle._creation is not None:
            calls = [handle._creation]
        try:
            for call in calls:
                refuse_own_turn(call.address, call.function)
            return
        except MpirpcError as error:
            refusal = str(error)
    if refusal:
        raise MpirpcError(refusal)


def wait(
    handles: Iterable[_F], num_returns: int = 1, timeout: float | None = None
) -> tuple[list[_F], list[_F]]:
    """Wait until some of the handles are done. One that has failed is done too.

    Args:
        handles: Futures of calls, futures of tasks, and RRefs. An RRef is done once its value has
            been made, and is not fetched. A handle that is listed twice counts once.
        num_returns: How many to wait for.
        timeout: Seconds; None for no limit, and 0 not to wait.

    Returns:
        A list of `num_returns` handles that are done, and a list of all the others, both in the
        order given. The first list is shorter if the timeout has run out.

    Raises:
        TypeError: One is neither a future nor an RRef.
        ValueError: The timeout is negative, or `num_returns` is out of its range.
    """
    deadline, left = deadline_after(timeout), _numbered(handles, "wait")
    if not left:
        return [], []
    if not (isinstance(num_returns, int) and 1 <= num_returns <= len(left)):
        raise ValueError(f"num_returns must be from 1 to {len(left)}, not {num_returns!r}")
    ready = (number for number, handle in left.items() if _is_done(handle))
    done = {number: left.pop(number) for number in [*itertools.islice(ready, num_returns)]}
    finished, ends = FinishedFutures(), []
    try:
        for number, handle in left.items() if len(done) < num_returns else ():
            ends.append(_end_of(handle))
            ends[-1].listen(finished, number)
        while len(done) < num_returns and _wait_for_one(finished, left, deadline):
            number = finished.numbers.popleft()
            done[number] = left.pop(number)
    finally:
        for end in ends:
            end.listeners.pop(finished, None)
    return [done[number] for number in sorted(done)], [*left.values()]


def _wait_for_one(finished: FinishedFutures, left: dict[int, Any], deadline: float | None) -> bool:
    if deadline is None and not finished.numbers:
        _refuse_own_turns(left.values())
        last: Any = local.request and next(reversed(left.values()))
        if hasattr(last, "wait_in_task"):  # a task's future, which can detect a deadlock
            return last.wait_in_task(left.values(), finished.wait)
    return finished.wait(deadline)


def as_completed(futures: Iterable[_F], timeout: float | None = None) -> Iterator[_F]:
    """Wait for several futures or RRefs, and take each as it is done.

    Args:
        futures: As the handles of `wait`. One that is listed twice comes once.
        timeout: Seconds from now for all of them; None for no limit, and 0 not to wait.

    Returns:
        An iterator of the futures.

    Raises:
        DeadlineError: From the iterator, when the timeout runs out. The calls go on.
        TypeError, ValueError: One is neither a future nor an RRef, or the timeout is negative.
    """
    deadline, finished = deadline_after(timeout), FinishedFutures()
    left = _numbered(futures, "as_completed")
    for number, handle in left.items():
        if _is_done(handle):
            finished.numbers.append(number)
        elif isinstance(handle, RRef):
            _end_of(handle).listen(finished, number)
        else:
            finished.watch(number, handle)

    def each(total: int) -> Iterator[_F]:
        while left:
            if not _wait_for_one(finished, left, deadline):
                raise DeadlineError(
                    f"{len(left)} of {total} futures are not done after {timeout:g} s"
                )
            yield left.pop(finished.numbers.popleft())

    return each(len(left))


def raise_first_error(futures: Sequence[Any]) -> None:
    """Wait for all futures, but raise as soon as one of them has failed."""
    for future in as_completed(futures):
        if error_of(future) is not None:
            future.wait()


@functools.cache
def install() -> None:
    """Make `torch.futures.wait_all` raise at the first failure of one of our futures.

    It does so for torch's RPC, whose errors are set from C++. A failure that is set from Python
    looks like a value to it, so it would go on waiting for the other futures.
    """

    def wait_if_ours(futures: list[Any]) -> None:
        if None not in futures and any(isinstance(future, Future) for future in futures):
            raise_first_error(futures)

    before_wait_all(wait_if_ours)
