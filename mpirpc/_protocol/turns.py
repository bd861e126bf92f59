"""Decides which call an actor runs next, and when the actor has ended.

Calls take turns: they start one at a time, in the order of arrival. The channel already keeps one
worker's calls in order, so calls carry no sequence numbers, and one that fails or is cancelled
leaves no gap that later calls would wait for.

The turn of an `async def` method ends at its first wait. The call then counts as unfinished until
its coroutine ends.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    def __init__(self) -> None:
        self.queue: deque[T] = deque()
        self.current: T | None = None  # the call whose turn it is
        self.unfinished = 0  # calls whose turn is over, and whose coroutines still run
        self.is_closed = False  # calls that start from now on are refused
        self.has_ended = False  # closed, with no call left, so nothing runs here any more

    def accept(self, call: T) -> bool:
        """Queue a call. Return False if the actor has ended, so that someone else must refuse
        it."""
        if not self.has_ended:
            self.queue.append(call)
        return not self.has_ended

    def start_next(self) -> T | None:
        """End the current turn, and return the next call.

        Return None if no call is queued. `has_ended` then says whether any can still come.
        """
        self.current = self.queue.popleft() if self.queue else None
        if self.current is None and self.is_closed and not self.unfinished:
            self.has_ended = True
        return self.current

    def abort(self) -> None:
        """End at once, without the calls that are queued or unfinished."""
        self.queue.clear()
        self.is_closed = self.has_ended = True

    @property
    def is_idle(self) -> bool:
        return self.current is None and not (self.queue or self.unfinished)
