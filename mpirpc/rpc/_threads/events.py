"""How one thread wakes another."""

from __future__ import annotations

import threading


class Bell:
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

    def sleep(self, seconds: float | None) -> None:
        self._silent.acquire(True, -1 if seconds is None else max(seconds, 0))


class Latch:
    """Something to wait for, that happens once."""

    __slots__ = ("bells", "done")

    def __init__(self) -> None:
        self.done = False
        self.bells: tuple[Bell, ...] = ()

    def set(self) -> None:
        self.done = True
        for bell in self.bells:
            bell.ring()
