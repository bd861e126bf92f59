"""Notes the signals that announce the end of a job, instead of dying of them."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from typing import Any

PREEMPTION = (signal.SIGUSR1, signal.SIGTERM)

_watches: list[Watch] = []
_earlier_handlers: dict[int, Any] = {}


class Watch:
    """Catches some signals until it is closed."""

    def __init__(self, signals: Iterable[int]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("Python lets only the main thread start to watch for signals")
        self._signals = [signal.Signals(number) for number in signals]
        self._received = 0
        _watches.append(self)
        for number in self._signals:
            earlier = signal.signal(number, _note)
            _earlier_handlers.setdefault(number, signal.SIG_DFL if earlier is None else earlier)

    def close(self) -> None:
        """Put the earlier handlers back, unless a signal came: the next must not cut the exit."""
        if self not in _watches or threading.current_thread() is not threading.main_thread():
            return
        _watches.remove(self)
        for number in self._signals:
            wanted = self._received or any(number in watch._signals for watch in _watches)
            if not wanted and signal.getsignal(number) is _note:
                signal.signal(number, _earlier_handlers.pop(number))


def _note(number: int, frame: object) -> None:
    for watch in _watches:
        if number in watch._signals:
            watch._received = number


def received() -> int | None:
    """The signal that this process has caught, or 0. None if it is not watching."""
    return max((watch._received for watch in _watches), default=None)


def watch_signals(signals: Iterable[int] = PREEMPTION) -> Watch:
    """Let a worker survive these signals, for a driver's `CheckpointManager` to learn of them.

    Call it on the main thread. The result's `close()` puts the earlier handlers back.
    """
    return Watch(signals)
