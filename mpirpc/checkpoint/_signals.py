"""Notes the signals that announce the end of a job, instead of dying of them."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType

from mpirpc._process import children

PREEMPTION = (signal.SIGUSR1, signal.SIGTERM)

_flags: list[SignalFlag] = []
_earlier_handlers: dict[int, Callable[[int, FrameType | None], object] | int] = {}


class SignalFlag:
    """Catches some signals until it is closed."""

    def __init__(self, signals: Iterable[int]) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("Python lets only the main thread start to watch for signals")
        self._signals = [signal.Signals(number) for number in signals]
        self._received = 0
        _flags.append(self)
        for number in self._signals:
            earlier = signal.signal(number, _note)
            _earlier_handlers.setdefault(number, signal.SIG_DFL if earlier is None else earlier)
        _shield_workers()

    def close(self) -> None:
        """Put the earlier handlers back, unless a signal came: the next must not cut the exit."""
        if self not in _flags or threading.current_thread() is not threading.main_thread():
            return
        _flags.remove(self)
        _shield_workers()
        for number in self._signals:
            wanted = self._received or any(number in flag._signals for flag in _flags)
            if not wanted and signal.getsignal(number) is _note:
                signal.signal(number, _earlier_handlers.pop(number))


Watch = SignalFlag  # its name in pickles from mpirpc 0.1.0


def _shield_workers() -> None:
    children.shield_from({number for flag in _flags for number in flag._signals})


def _stop_watching_in_child() -> None:
    """With this rank's handlers, a forked child would ignore `Process.terminate`."""
    _flags.clear()
    _shield_workers()
    while _earlier_handlers:
        number, earlier = _earlier_handlers.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, earlier)


os.register_at_fork(after_in_child=_stop_watching_in_child)


def _note(number: int, frame: object) -> None:
    for flag in _flags:
        if number in flag._signals:
            flag._received = number


def received() -> int | None:
    """The signal that this process has caught, or 0. None if it is not watching."""
    return max((flag._received for flag in _flags), default=None)


def watch_signals(signals: Iterable[int] = PREEMPTION) -> SignalFlag:
    """Let a worker survive signals, for a driver's `CheckpointManager` to learn of them.

    Args:
        signals: By default SIGUSR1 and SIGTERM.

    Returns:
        An object whose `close()` puts the earlier handlers back, unless a signal has come.

    Raises:
        ValueError: This is not the main thread, or a number is not a signal's.
    """
    return SignalFlag(signals)
