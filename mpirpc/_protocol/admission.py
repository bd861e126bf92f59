"""Decides which of the calls that are queued on a worker may start.

A worker has a fixed number of slots, `num_worker_threads`. A handler holds a slot while it
computes, and lends it out while it waits for a call, a value or a gradient. If it kept the slot, a
deep enough nest of calls would take every slot and deadlock.

There are two queues. A nested call is one that a handler or a callback has made, and a fresh call
is any other. Nested calls start first, because a handler somewhere is waiting for each of them.

A waiting handler has no slot, but still occupies a thread. So once `max_waiting` handlers wait,
only nested calls start, and a flood of fresh ones stays in the queue. That limit cannot be
absolute, since the waiting handlers may depend on a call that is still queued, as in a server that
answers in batches. So while no call starts, the limit rises by `INCREMENT` at a time, with a longer
pause before each rise.

The scheduler's lock guards this object, except that any thread may append to the two queues.
"""

from __future__ import annotations

from collections import deque
from typing import Protocol

INCREMENT = 512  # how many more handlers may wait after each rise of the limit
PAUSE_SECONDS = 0.1  # before the first rise; twice as long before the second, and so on


class Handler(Protocol):
    """What admission needs to know of a call. RPC's `Request` is the implementation."""

    is_running: bool  # it has started and not finished, whether it computes or waits
    # Its function returns a future, and so does not block on the calls that it makes.
    is_async: bool
    waits: int  # how many things it is waiting for; while there is any, its slot is lent out
    seconds: float  # the time that it spent in the user's function


class Admission:
    def __init__(self, slots: int, max_waiting: int) -> None:
        self.slots = slots
        self.max_waiting = max_waiting
        self.nested: deque[Handler] = deque()
        self.fresh: deque[Handler] = deque()
        self.computing = 0  # handlers that hold a slot
        self.waiting = 0  # handlers that have lent theirs
        self._increments = 0  # how often the limit on waiting handlers has risen
        self._started = 0  # how many calls have ever started
        # The value of `_started` at the last check, and since when it has had that value.
        self._last_progress: tuple[int, float] | None = None

    @property
    def queued(self) -> int:
        return len(self.nested) + len(self.fresh)

    @property
    def is_holding_back(self) -> bool:
        """Whether fresh calls are queued, and may not start because too many handlers wait."""
        return bool(self.fresh) and self.waiting >= self.max_waiting + INCREMENT * self._increments

    def can_start(self) -> bool:
        has_call = self.nested or (self.fresh and not self.is_holding_back)
        return self.computing < self.slots and bool(has_call)

    def start_next(self) -> Handler | None:
        """Give a slot to the next call, and return that call. Return None if none may start now."""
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
        """Note that a handler begins to wait for something. Return True if that frees a slot."""
        handler.waits += 1
        if handler.waits > 1 or not handler.is_running:
            return False
        self.computing -= 1
        self.waiting += 1
        return True

    def reclaim(self, handler: Handler) -> None:
        """Note that one of a handler's waits is over.

        After its last wait the handler goes on at once, even if all slots are taken. So `computing`
        can exceed `slots` for a while.
        """
        handler.waits -= 1
        if not handler.waits and handler.is_running:
            self.computing += 1
            self.waiting -= 1

    def raise_limit_if_stuck(self, now: float) -> bool:
        """Raise the limit on waiting handlers, if no call has started for a whole pause.

        Call this now and then while calls are held back. It returns True if the limit has risen.
        """
        if self._last_progress is None or self._last_progress[0] != self._started:
            self._last_progress = (self._started, now)
        if not self.is_holding_back or now - self._last_progress[1] < PAUSE_SECONDS * (
            self._increments + 1
        ):
            return False
        self._increments += 1
        self._last_progress = None
        return True
