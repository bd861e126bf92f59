"""How one thread wakes another."""

from __future__ import annotations

import threading

from mpirpc._process.interrupts import deliver, held, interruptible


class Wakeup:
    """One thread sleeps on this. A ring that comes first ends the next sleep at once.

    It is a bare lock because `SimpleQueue.get` waits for ever if the thread loses its core for the
    length of the timeout, and `Event` is several times slower.
    """

    __slots__ = ("_silent",)

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        try:
            self._silent.release()
        except RuntimeError:  # it is ringing already
            pass

    @interruptible
    def sleep(self, seconds: float | None) -> None:
        if held:
            deliver()
        self._silent.acquire(True, -1 if seconds is None else max(seconds, 0))


class Latch:
    """Something to wait for, that happens once."""

    __slots__ = ("done", "sleepers")

    def __init__(self) -> None:
        self.done = False
        self.sleepers: tuple[Wakeup, ...] = ()

    def set(self) -> None:
        self.done = True
        for sleeper in self.sleepers:
            sleeper.ring()
