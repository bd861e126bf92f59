"""Whose turn it is on an actor, and when the actor ends.

Calls start one at a time, in the order of arrival. The transport keeps one worker's calls in order,
so they need no numbers, and one that fails or is cancelled leaves no gap to wait for. A coroutine's
turn ends at its first wait, and the call is then unfinished until the coroutine is.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    def __init__(self) -> None:
        self.queue: deque[T] = deque()
        self.current: T | None = None
        self.unfinished = 0
        self.is_closed = False  # calls that start from now on are refused
        self.has_ended = False  # nothing runs here any more

    def accept(self, call: T) -> bool:
        """False if the actor has ended, so that someone else must refuse the call."""
        if not self.has_ended:
            self.queue.append(call)
        return not self.has_ended

    def start_next(self) -> T | None:
        """The last turn is over. None if no call waits, and the actor may then have ended."""
        self.current = self.queue.popleft() if self.queue else None
        if self.current is None and self.is_closed and not self.unfinished:
            self.has_ended = True
        return self.current

    def abort(self) -> None:
        """End without the calls that wait or are unfinished."""
        self.queue.clear()
        self.is_closed = self.has_ended = True

    @property
    def is_idle(self) -> bool:
        return self.current is None and not (self.queue or self.unfinished)
