"""Keeps a rank and its data workers alive through the signals that announce the end of a job.

The rank only notes such a signal, so that it can finish its training step and save.

SLURM and mpiexec can signal every process of a job, and a DataLoader raises as soon as one of its
worker processes dies, which is before the rank has saved. A signal handler in the worker would not
help: torch installs its own, and a Python handler cannot tell the scheduler's SIGTERM from that of
`Process.terminate`. So each worker starts with the signals blocked, and a thread in it receives
them with `sigtimedwait`, which reports the sender.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from mpirpc._process import ending
from mpirpc._text import log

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
        """Put the earlier handlers back. After a signal ours stay, so that the exit can finish."""
        if self not in _flags or threading.current_thread() is not threading.main_thread():
            return
        _flags.remove(self)
        _shield_workers()
        for number in self._signals:
            wanted = self._received or any(number in flag._signals for flag in _flags)
            if not wanted and signal.getsignal(number) is _note:
                signal.signal(number, _earlier_handlers.pop(number))


def _shield_workers() -> None:
    shield_from({number for flag in _flags for number in flag._signals})


def _stop_watching_in_child() -> None:
    """Restore the handlers in a forked child, which would otherwise ignore `terminate()`."""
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
    """Return the signal that this process has caught, or 0. None means that it is not watching."""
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


# The workers of these modules only serve their parent. A process that runs the program's own target
# may have handlers of its own, and is left alone.
_LIBRARIES = ("torch.utils.data.", "torchdata.", "multiprocessing.", "concurrent.futures.")
_LOOK_SECONDS = 1.0

_shielded: frozenset[int] = frozenset()
_ever_shielded: set[int] = set()


def shield_from(signals: Collection[int]) -> None:
    """Have workers that start from now on survive these signals, unless their parent sends them."""
    global _shielded
    if not hasattr(signal, "sigtimedwait"):
        return
    if signals and not _ever_shielded:
        _wrap_start()
        if early := [child.name for child in multiprocessing.active_children() if child.daemon]:
            log.warning(
                "mpirpc: the child processes %s started before signals were watched, so a signal "
                "to the whole job ends them. If they are a DataLoader's, that ends the job before "
                "it saves: build the CheckpointManager before iterating over the loader.",
                ", ".join(early),
            )
    _shielded = frozenset(signals)
    _ever_shielded.update(signals)


def _wrap_start() -> None:
    start = BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: Any) -> None:
        target: Any = getattr(process, "_target", None)
        if not (_shielded and str(getattr(target, "__module__", "")).startswith(_LIBRARIES)):
            process._mpirpc_signals = _UnblockedOnArrival()
            return start(process)
        process._target = functools.partial(_work, _shielded, os.getpid(), target)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _shielded)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]


class _UnblockedOnArrival:
    """Unblocks the signals in the child that unpickles it.

    A fork server that was started for a worker has the signals blocked. Its other children would
    inherit that, although they are no workers.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, _ever_shielded)


def _work(
    signals: frozenset[int],
    parent: int,
    target: Callable[..., object],
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_take, args=(signals, parent), name="signals", daemon=True).start()
    target(*args, **kwargs)


def _take(signals: frozenset[int], parent: int) -> None:
    """In a worker: exit on the parent's signal. After anyone else's, exit once the parent has."""
    was_signalled, parent_process = False, multiprocessing.parent_process()
    assert parent_process is not None
    while not was_signalled or parent_process.is_alive():
        if (taken := signal.sigtimedwait(signals, _LOOK_SECONDS)) is not None:
            if taken.si_signo == signal.SIGTERM and taken.si_pid == parent:
                break
            was_signalled = True
    ending.exit_now(0)  # as torch's handler does: any other status is an error in the parent
