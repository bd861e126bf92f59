"""Waiting for whichever of several futures is done first: `as_completed`, and torch's
`wait_all`."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from mpirpc._process.interrupts import uninterruptible
from mpirpc.errors import DeadlineError
from mpirpc.rpc._handles import rref
from mpirpc.rpc._handles.failure import error_of
from mpirpc.rpc._handles.future import Future, deadline_after
from mpirpc.rpc._threads.events import Latch, Wakeup
from mpirpc.rpc._torch_private import before_wait_all

_F = TypeVar("_F")


class FinishedFutures:
    """A queue of the numbers of futures, in the order in which they finish. One thread reads it.

    It must not hold the futures themselves. They hold it through their callbacks, from C++, where
    the garbage collector could not see the cycle.
    """

    def __init__(self) -> None:
        self.numbers: deque[int] = deque()
        self._latch = Latch()

    @uninterruptible
    def _note(self, number: int, _: object) -> None:
        self.numbers.append(number)
        self._latch.set()

    @uninterruptible  # torch swallows what is raised in a callback that it runs at once
    def watch(self, number: int, future: Any) -> None:
        future.add_done_callback(functools.partial(self._note, number))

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


def as_completed(futures: Iterable[_F], timeout: float | None = None) -> Iterator[_F]:
    """Wait for several futures, and take each as it is done.

    Args:
        futures: Any that have `done` and `add_done_callback`. One that is listed twice comes once.
        timeout: Seconds from now for all of them; None for no limit, and 0 not to wait.

    Returns:
        An iterator of the futures.

    Raises:
        DeadlineError: From the iterator, when the timeout runs out. The calls go on.
        TypeError, ValueError: One is not a future, or the timeout is negative.
    """
    deadline, finished = deadline_after(timeout), FinishedFutures()
    left: dict[int, Any] = dict(enumerate(dict.fromkeys(futures)))
    for number, future in left.items():
        if not hasattr(future, "add_done_callback"):
            raise TypeError(f"as_completed takes futures, not {type(future).__name__}")
        if future.done():
            finished.numbers.append(number)
        else:
            finished.watch(number, future)

    def each(total: int) -> Iterator[_F]:
        while left:
            if not finished.wait(deadline):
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
