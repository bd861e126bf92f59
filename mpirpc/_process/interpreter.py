"""The hooks into the interpreter's exit that Python has no public way to set.

The other changes that mpirpc makes to the interpreter are in `exit_status` and `interrupts`.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import threading
from collections.abc import Callable
from typing import NoReturn

exit_now = os._exit


def before_os_exit(callback: Callable[[int], None]) -> None:
    """Have `os._exit(status)` call `callback(status)` first."""

    def _exit(status: int) -> NoReturn:
        callback(status)
        exit_now(status)

    os._exit = _exit


def when_main_returns(callback: Callable[[], None]) -> None:
    """Have `callback` run before Python joins the other threads, which is before `atexit`."""
    # Later hooks run first, and this module's hook joins threads that may be waiting for a peer.
    importlib.import_module("concurrent.futures.thread")
    with contextlib.suppress(RuntimeError):  # the main thread has returned already
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def exit_before_finalize(status: int) -> None:
    """Let Python clean up and close its files, but exit before mpi4py's last hook finalizes MPI."""
    libc = ctypes.CDLL(None)
    # Both kinds of hook run newest first. Python's take no argument, so C's carries the status.
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(status), None)
    ctypes.pythonapi.Py_AtExit(libc.exit)
