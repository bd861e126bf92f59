"""The two objects with which one thread wakes another. Neither needs a lock around it."""

from __future__ import annotations

import threading

from mpirpc._process.interrupts import deliver, held, interruptible


class Wakeup:
    """An alarm on which one thread sleeps, and which any thread may ring.

    A ring that comes before the sleep is remembered, and ends that sleep at once. So a sleeper must
    check its own condition again whenever it wakes.

    This is a bare lock, because the two obvious choices fail. `threading.Event` is several times
    slower. `SimpleQueue.get` waits for ever if its thread loses the core for the length of the
    timeout.
    """

    __slots__ = ("_silent",)

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        try:
            self._silent.release()
        except RuntimeError:  # it has been rung already
            pass

    def take_ring(self) -> bool:
        """Return whether a sleep would have ended at once, and forget that ring."""
        return self._silent.acquire(False)

    @interruptible
    def sleep(self, seconds: float | None) -> None:
        """Sleep until a ring, or for at most `seconds`. A signal's handler may raise here."""
        if held:
            deliver()
        self._silent.acquire(True, -1 if seconds is None else max(seconds, 0))


class Latch:
    """An event that happens once, such as the end of a call.

    It has no `wait` of its own, since a waiting thread should poll for messages meanwhile. Wait for
    it with `Scheduler.wait`, which adds the thread's `Wakeup` to `sleepers` before it sleeps.
    """

    __slots__ = ("done", "sleepers")

    def __init__(self) -> None:
        self.done = False
        self.sleepers: tuple[Wakeup, ...] = ()

    def set(self) -> None:
        self.done = True
        for sleeper in self.sleepers:
            sleeper.ring()
