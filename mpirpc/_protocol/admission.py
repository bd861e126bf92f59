"""Which queued call may start.

A handler holds a slot while it computes, and lends it while it waits for a call, a value or a
gradient. Nested calls go first, since a handler somewhere waits for each. Every waiting handler
keeps a thread, so past a limit only nested calls start, and a flood waits in the queue. But those
handlers may be waiting for a call that is in that queue. So while nothing moves, the limit rises in
steps, each after a longer pause than the last.
"""

from __future__ import annotations

from collections import deque
from typing import Protocol

INCREMENT = 512
PAUSE_SECONDS = 0.1


class Handler(Protocol):
    is_running: bool
    is_async: bool  # it returns a future, and so does not wait for its calls
    waits: int  # how many things it is waiting for
    seconds: float  # spent in the user's function


class Admission:
    def __init__(self, slots: int, max_waiting: int) -> None:
        self.slots = slots
        self.max_waiting = max_waiting
        self.nested: deque[Handler] = deque()
        self.fresh: deque[Handler] = deque()
        self.computing = 0  # handlers that hold a slot
        self.waiting = 0  # handlers that have lent theirs
        self._increments = 0
        self._started = 0
        self._last_progress: tuple[int, float] | None = (
            None  # `_started`, and since when it has been that
        )

    @property
    def queued(self) -> int:
        return len(self.nested) + len(self.fresh)

    @property
    def is_holding_back(self) -> bool:
        return bool(self.fresh) and self.waiting >= self.max_waiting + INCREMENT * self._increments

    def can_start(self) -> bool:
        has_call = self.nested or (self.fresh and not self.is_holding_back)
        return self.computing < self.slots and bool(has_call)

    def start_next(self) -> Handler | None:
        if self.computing >= self.slots:
            return None
        if self.nested:
            handler = self.nested.popleft()
        elif self.fresh and self.waiting < self.max_waiting + INCREMENT * self._increments:
            handler = self.fresh.popleft()
        else:
            return None
        handler.is_running = True
        self.computing += 1
        self._started += 1
        return handler

    def finish(self, handler: Handler) -> None:
        handler.is_running = False
        if handler.waits:
            self.waiting -= 1
        else:
            self.computing -= 1
        if self._increments and self.waiting < self.max_waiting:
            self._increments = 0

    def lend(self, handler: Handler) -> bool:
        """A handler begins to wait for something. True if that frees a slot."""
        handler.waits += 1
        if handler.waits > 1 or not handler.is_running:
            return False
        self.computing -= 1
        self.waiting += 1
        return True

    def reclaim(self, handler: Handler) -> None:
        """The wait is over. The handler goes on at once, even if all slots are taken."""
        handler.waits -= 1
        if not handler.waits and handler.is_running:
            self.computing += 1
            self.waiting -= 1

    def raise_limit_if_stuck(self, now: float) -> bool:
        """Call this now and then while calls are held back. True if the limit has risen."""
        if self._last_progress is None or self._last_progress[0] != self._started:
            self._last_progress = (self._started, now)
        if not self.is_holding_back or now - self._last_progress[1] < PAUSE_SECONDS * (
            self._increments + 1
        ):
            return False
        self._increments += 1
        self._last_progress = None
        return True
