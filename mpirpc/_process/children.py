"""Keeps a rank's data workers alive through the signals that announce the end of the job.

SLURM and mpiexec can signal every process of a job, and a DataLoader raises as soon as one of its
workers dies, which is before the rank has saved. No handler will do in the worker: torch sets its
own, and Python's cannot tell the scheduler's SIGTERM from that of `Process.terminate`. So the
worker starts with the signals blocked, and a thread of its own takes them and looks at the sender.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection
from multiprocessing.process import BaseProcess
from typing import Any

from mpirpc._process import interpreter
from mpirpc._text import log

# Their workers only serve the parent. A process that runs the program's own target may have
# handlers of its own, and is left alone.
_LIBRARIES = ("torch.utils.data.", "torchdata.", "multiprocessing.", "concurrent.futures.")
_LOOK_SECONDS = 1.0

_shielded: frozenset[int] = frozenset()
_ever_shielded: set[int] = set()


def shield_from(signals: Collection[int]) -> None:
    """Workers that start from now on outlive these signals, unless their parent sent them."""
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
    """A fork server that began with a worker has the signals blocked, as would all its children."""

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
    """Exit when the parent asks, or once it is gone if someone else has asked."""
    was_signalled, parent_process = False, multiprocessing.parent_process()
    assert parent_process is not None
    while not was_signalled or parent_process.is_alive():
        if (taken := signal.sigtimedwait(signals, _LOOK_SECONDS)) is not None:
            if taken.si_signo == signal.SIGTERM and taken.si_pid == parent:
                break
            was_signalled = True
    interpreter.exit_now(0)  # as torch's handler does: any other status is an error in the parent
